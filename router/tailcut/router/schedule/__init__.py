"""When and where each request runs. Nothing here does I/O or reads a clock: the simulator runs it as it is.

A request opens a `lease` on its `ticket`. The `dispatcher` passes that to the `scheduler`, which keeps the
`queue` and asks a policy (`placement`, or one of the `rivals`) for a `replica`. `costs` says how long things
take, `shedding` whom to refuse, and the `ledger` keeps the totals that the autoscaler reads.
"""
