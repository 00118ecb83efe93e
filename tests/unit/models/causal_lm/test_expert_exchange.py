"""How the tokens of divided experts are cut into chunks."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from raynpu.models.causal_lm.expert_exchange import plan_chunks

SHAPES = st.sampled_from([(2, 2, 1), (2, 2, 5), (3, 3, 2)])


@given(arrays(np.int64, SHAPES, elements=st.sampled_from([0, 1, 3, 50])), st.booleans())
def test_the_ranks_agree_on_chunks_that_hold_each_row_once(loads, overlaps):
    ranks, _, own = loads.shape
    plans = [plan_chunks(loads, rank, overlaps) for rank in range(ranks)]
    for rank, (chunks, outgoing) in enumerate(plans):
        assert chunks and outgoing.sum(0).tolist() == loads[rank].flatten().tolist()
        for number, chunk in enumerate(chunks):
            assert chunk.received == [others[number].sent[rank] for others, _ in plans]
            sent_here = np.stack([rows[number, rank * own : (rank + 1) * own] for _, rows in plans])
            assert chunk.counts.tolist() == sent_here[:, chunk.span].tolist()
            assert chunk.counts.sum() == sent_here.sum()
