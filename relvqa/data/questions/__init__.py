"""The questions of a dataset: splits, words, answers and vocabularies."""
