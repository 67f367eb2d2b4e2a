"""The private names of other libraries that the package uses, and the tools with which it patches them.

When a new release of fastai or torch breaks something, look here first: tests/compat tests these names. The lasting
patches of fastai are in `patches`.

May import `errors`.
"""
