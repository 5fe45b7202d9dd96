"""The only code that changes how a loaded model computes. `setup.install` is the way in.

A model keeps transformers' classes. Only single modules of that one instance get a new `forward`.
"""
