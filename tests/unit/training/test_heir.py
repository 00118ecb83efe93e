"""What happens to a save whose driver has been killed."""

import json
import threading
import time

import pytest

from raynpu import InputError
from raynpu.run.lease import Lease
from raynpu.storage import Location
from raynpu.training.heir import commit_snapshot
from raynpu.training.messages import Will
from tests.support.runs import TOY, wait_until


@pytest.fixture
def orphaned(train):
    """A run whose driver died while the last checkpoint was being written, and the will that it left."""
    run = train(TOY, "checkpoint.every=5", "checkpoint.keep=null")
    manifest = run.checkpoint(10) / "manifest.json"
    facts = {"manifest_facts": {}, "data_stamps": {}, "storage_timeout_s": 5}
    will = Will(run=str(run.folder), lease="dead", tag="", snapshot=manifest.read_text(), **facts)
    manifest.unlink()
    (run.folder / "lease.json").write_text('{"token": "dead"}')
    (run.folder / "result.json").write_text('{"status": "running", "step": 9}')
    return run, will


def test_it_is_committed_once_its_shards_are_whole_and_the_next_job_waits_for_that(orphaned):
    run, will = orphaned
    (shard,) = run.checkpoint(10).iterdir()
    shard.rename(draft := shard.with_name("draft"))
    threading.Thread(target=commit_snapshot, args=[will, []]).start()
    wait_until(lambda: json.loads((run.folder / "lease.json").read_text()).get("closing"), "the lease", timeout_s=9)
    # Long enough for a renewal, on which a job is otherwise refused.
    threading.Thread(target=lambda: (time.sleep(2.5), draft.rename(shard))).start()
    with Lease(Location.parse(run.folder), print):
        assert run.checkpoints() == [5, 10] and run.result == {"status": "interrupted", "step": 10}


def test_nothing_is_committed_after_a_takeover_or_a_change_to_the_data(orphaned):
    run, will = orphaned
    with pytest.raises(InputError, match="has changed"):
        commit_snapshot(will.model_copy(update={"data_stamps": {__file__: (1, 1)}}), [])
    (run.folder / "lease.json").write_text('{"token": "another"}')
    commit_snapshot(will, [])
    assert run.checkpoints() == [5] and (run.folder / "lease.json").read_text() == '{"token": "another"}'
