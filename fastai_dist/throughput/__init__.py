"""`ThroughputCallback`: where a fit's time goes, and what to try. `callback` measures, and `report` explains.

May import `training` and all below it.
"""
