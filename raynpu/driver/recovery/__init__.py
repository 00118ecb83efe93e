"""Notices a failure, decides what to do about it, and carries that decision out.

`driver/supervisor.py` takes a failure through these files, in this order:

1. `attempt` runs the ranks once, and makes a `failure.Failure` of a rank's exception, a dead process, a lost node or a
   hang, which `watchdog` detects. It kills the other ranks and picks the root cause.
2. `policy.after_failure` decides, without side effects, to restart, wait or stop, and which devices to exclude.
3. `actions` applies that decision to the launcher and records it.
4. `rollback` chooses the checkpoint to restart from. If the job stops instead, `failure_report` describes why.

To add a kind of failure, add its name to `Cause` in `training/messages.py`. Recognize it in `training/failures.py` if a
rank raises it, or in `attempt` if only the driver can see it. Then handle it in `policy`.
"""
