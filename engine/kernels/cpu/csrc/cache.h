// `cache.py` mirrors this struct field for field.
#pragma once
#include <stdint.h>

// One layer of the KV pool, and the attention heads that use it.
typedef struct {
    char *pages;  // the K page of head 0 in block 0
    int64_t block_bytes, head_bytes, page_bytes;
    const float *cos_sin, *query_norm, *key_norm;
    const float *query_tails, *keys;  // the other two inputs of STORE_MLA
    const float *sinks;  // if not NULL, a logit for each head that joins only the denominator
    int32_t type, heads, kv_heads, head_dim;
    int32_t latent;  // nonzero for MLA: no V page, and a value is a key's first `latent` elements
    int32_t dcp, dcp_rank;  // this pool has the entries i of a block table with i % dcp == dcp_rank
    int32_t hides_first;  // only the query at position 0 sees the key at position 0
    int32_t rotary_dim;  // in GQA, RoPE turns only this many of a head's first dimensions
    int32_t window;  // if nonzero, a query sees only this many keys, its own included
} Cache;
