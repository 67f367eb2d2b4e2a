"""`python -m fastai_dist`, which is the same as `fastai-dist`."""

import sys

from .launchers.cli import main

sys.exit(main())
