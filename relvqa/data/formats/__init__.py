"""File readers: one module for each region format, question format or published dataset.

To add a region format:

1. Write a module with `find_regions(search: RegionSearch)`; `lmdb_records.py` is a short example. Select its files
   with `search.list_files(pattern)`, and yield `search.convert_images(origin, paths, images)`, where `images` is a
   generator of `Image`. Caching, padding removal, and box scaling and validation are then applied for you.
2. Add the module to `REGION_FORMATS` in `region_registry.py`. A format of boxes with classes and no features goes
   in `LABEL_FORMATS` instead, and calls `search.convert_labels` and `write_label_store`, as `voc.py` does.
3. Add a writer to `WRITERS` in `tests/region_writers.py`, which runs the shared tests on it (a label format is tested
   in `tests/data/test_label_formats.py`), and a row to the table in `docs/regions.md`.
"""
