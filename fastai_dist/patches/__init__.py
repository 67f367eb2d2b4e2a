"""What importing the package changes in fastai, fastcore and multiprocessing, each change with its reason.

May import any folder but `live`.
"""
