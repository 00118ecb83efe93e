"""Pairs images with their labels, for each value of `data.layout`.

To add a layout whose labels are mask files, change these places:

1. `Layout` in `../schema.py`: add the value.
2. `Listings._has` in `listings.py`: say which splits exist.
3. `Listings._folders`: return a split's image folder and mask folder, as for `ade20k`. If the files do not pair by
   stem, add a branch to `Listings._files` instead, as for `cityscapes`.
4. Only if it has fixed classes: `BUILT_IN` in `classes.py` names them, and `DatasetLayout._masks` in `layout.py` maps
   the stored values to them. The tables are in `../labels.py`. If it has none, treat it like `folders` in
   `defines_classes` in `classes.py`, so that fine-tuning inherits the source's classes.
5. The table in docs/images.md, and a test in tests/unit/data/images/test_layouts.py. Then run `make docs`.

For labels in a new file format, such as polygons, step 3 is a branch in `Listings._files`. Also add:

- a parser in `../annotations/`, and a subclass of `Pairs` in `../datasets.py` that draws the labels;
- the new kind to `Listings.kind`, and a branch to `DatasetLayout._read_split` that builds that subclass;
- a branch to `_of_a_labelling_tool` in `classes.py`, if the files name the classes;
- the kind to `_KINDS_OF_SETTINGS` in `../spec.py`, for each of those settings that it supports.
"""
