"""One layer of causal attention over a long sequence, whose blocks lie scattered in the pool."""

from dataclasses import replace

import numpy as np

from support.graphs import batch_of, feed_heads, new_graph, scoring_of

TOKENS = 600  # past two borders between spans
BLOCKS = np.random.default_rng(0).permutation(96)


def attention_graph(heads, kv_heads, head_dim, variant="plain", **rules):
    graph = new_graph(kv_heads, head_dim)
    scoring = replace(scoring_of(variant, heads, head_dim), **rules)
    graph.attention(*feed_heads(graph, TOKENS, heads), scoring=scoring, layer=0)
    return graph


def in_chunks(runner, borders):
    pieces = np.split(np.arange(TOKENS), borders)
    return np.concatenate([runner.run(batch_of([(piece, piece[0], BLOCKS[:40])])).logits for piece in pieces])
