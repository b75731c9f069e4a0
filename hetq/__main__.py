from hetq.cli import as_process

as_process()
