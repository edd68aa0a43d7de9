"""The places that keep bytes.

Each kind of store has one module, with a `Storage` for the objects of a dataset and a `Files` for whole
files outside one, such as shards. `resolve` chooses among them.
"""
