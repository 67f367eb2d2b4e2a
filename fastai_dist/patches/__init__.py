"""What importing the package changes in fastai, fastcore and multiprocessing, each change with its reason.

    fastai_patches      installs the changes to the Learner, its loop and its files. Begin reading here
    saving              `save`, `load` and `export` on several ranks
    outside             warnings about a fit outside `distrib_ctx`
    data_preparation    downloads and the like, which one rank makes for all
    cpu_share           each rank's share of the machine's cores
    loader_workers      how a loader's workers start, and outlast a SIGTERM
    fastcore_repairs    what newer releases of fastcore break in fastai

May import any folder but `live`.
"""
