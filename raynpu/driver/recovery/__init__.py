"""Notices a failure, decides what to do about it, and carries that decision out.

`driver/supervisor.py` takes a failure through these files, in this order:

1. `attempt` runs the ranks once, and makes a `failure.Failure` of a rank's exception, a dead process, a lost node or a
   hang, which `watchdog` detects. It kills the other ranks and picks the root cause.
2. `policy.after_failure` decides, without side effects, to restart, wait or stop, and which devices to exclude.
3. `actions` applies that decision to the launcher and records it.
4. `rollback` chooses the checkpoint to restart from. If the job stops instead, `failure_report` describes why.

A device that is out of memory leaves this path after step 1, for `memory`. If one has computed wrongly,
`wrong_results` first drops the state that it may have spoilt.

To add a kind of failure:

1. Add its name to `Cause` in `training/messages.py`.
2. Recognize it in `describe` in `training/failures.py` if a rank raises it, or in `attempt` if only the driver can see
   it. A failed write is not raised: see `driver/committer.py` and `checkpoint/snapshots/writer.py`.
3. Give it a branch in `policy.after_failure`. A failure that `repeats` stops the job before any exclusion. A rank's
   `suspects` are devices, and a `Place` without a device is a whole node.
4. `actions` adds a confirmed exclusion to the bad devices that later jobs avoid, so exempt a fault that passes.
5. Add a row to docs/recovery.md, and tests to tests/unit/driver/test_policy.py.
"""
