"""Programs that hetq did not build: a `.pte`, an ETRecord, or the run of a user's script.

Nothing here imports torch until an ETDump is read or a project is opened.
"""
