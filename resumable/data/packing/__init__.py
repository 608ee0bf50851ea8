"""Packing documents of any length into rows of one length.

- `plan`: which pieces of which documents make each row. It needs only their lengths.
- `rows`: the tensors of a row and of a batch.
- `packed`: `rs.pack`, and the two data sets that it makes.
"""
