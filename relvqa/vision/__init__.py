"""Pretrained networks that extract regions from photos and embed texts. Loading one needs the `vision` extra."""
