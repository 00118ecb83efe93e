"""Prove that the cluster's collectives work: `python jobs/selftest.py [key=value...]`."""

from raynpu.cli import run_script, selftest

if __name__ == "__main__":
    run_script(selftest.selftest)
