// Sliding-window attention. A head's ring is a row of blocks, each a K page and then a V page.
//
// The ring has a block's worth of spare tokens, so a short span is written straight to it. A long
// span would overwrite keys that its first queries need. Its blocks after the first therefore go to
// a scratch buffer, and the last of its tokens are written to the ring once all have attended.
//
// Splits begin at the same positions as in full attention, and keys outside the window have a
// weight of exactly zero. A query's result thus does not depend on where its chunk begins.
#pragma once
#include "attention.h"

#define SHORT_SPAN (BLOCK_TOKENS + 1)
#define SCRATCH_ROWS 8  // a long span has at most one scratch block for this many tokens
#define SKIP_UNIT 32  // whole pairs of vectors, so that each softmax weight keeps its lane

// `attention.py` mirrors this struct. `Cache.block_bytes` is the size of a slot.
typedef struct {
    char *scratch;  // [block, KV head, K|V page]
    int32_t ring_blocks;
} Window;

// A task: one KV head of a chunk, and where the chunk's sequence has its keys.
typedef struct {
    QueryChunk chunk;  // is first, so that a pointer to it also leads to the rest
    int head;
    char *ring, *scratch;
    int first_scratch;  // the first of the sequence's blocks that is in `scratch`
    int end;  // of the span
} WindowTask;

// Chunks are numbered with gaps, so that a sequence's first number needs no prefix sum.
INLINE int first_chunk_number(const Batch *batch, int sequence) {
    return sequence + batch->query_starts[sequence] / CHUNK_ROWS;
}

static int window_tasks(const Op *op, const Batch *batch) {
    return batch->sequences ? first_chunk_number(batch, batch->sequences) * op->cache.kv_heads : 0;
}

// Returns 0 if the task's number falls in a gap.
static int find_window_task(const Op *op, const Batch *batch, int index, WindowTask *task) {
    const Cache *cache = &op->cache;
    const int numbers = first_chunk_number(batch, batch->sequences), number = index % numbers;
    int sequence = 0;
    for (int after = batch->sequences; after - sequence > 1;) {
        const int middle = (sequence + after) / 2;
        if (first_chunk_number(batch, middle) <= number) sequence = middle;
        else after = middle;
    }
    const int first = batch->query_starts[sequence], end = batch->query_starts[sequence + 1];
    const int row = first + (number - first_chunk_number(batch, sequence)) * CHUNK_ROWS;
    if (row >= end) return 0;
    const int head = index / numbers, start = batch->positions[first];
    const size_t scratch_page = ((size_t)first / SCRATCH_ROWS * cache->kv_heads + head) * 2;
    *task = (WindowTask){
        .chunk = {row, MIN(CHUNK_ROWS, end - row), batch->positions[row]},
        .head = head,
        .ring = cache->pages + batch->slots[sequence] * cache->block_bytes + head * cache->head_bytes,
        .scratch = ((const Window *)op->weight)->scratch + scratch_page * cache->page_bytes,
        .first_scratch = end - first > SHORT_SPAN ? start / BLOCK_TOKENS + 1 : INT32_MAX,
        .end = start + end - first,
    };
    return 1;
}

INLINE char *ring_page(const Op *op, const WindowTask *task, int block) {
    return task->ring + block % ((const Window *)op->weight)->ring_blocks * 2 * op->cache.page_bytes;
}

// The K page that holds a block while the step attends.
INLINE char *window_page(const Op *op, const WindowTask *task, int block) {
    if (block < task->first_scratch) return ring_page(op, task, block);
    return task->scratch + (block - task->first_scratch) * op->cache.kv_heads * 2 * op->cache.page_bytes;
}

static void window_store_task(const Op *op, const Batch *batch, int index) {
    WindowTask task;
    if (!find_window_task(op, batch, index, &task)) return;
    for (int row = task.chunk.first; row < task.chunk.first + task.chunk.count; row++) {
        const int position = batch->positions[row];
        write_queries(op, row, task.head);
        write_key_and_value(op, row, task.head, position, window_page(op, &task, position / BLOCK_TOKENS));
    }
}

static void attend_window_splits(const Op *op, const PrefixGroup *group, int head, int heads,
                                 const Accumulators *all) {
    const Cache *cache = &op->cache;
    const WindowTask *task = (const WindowTask *)group->chunks;
    const int blocks = CEIL_DIV(group->end, BLOCK_TOKENS);
    int base = MAX(task->chunk.start - cache->window + 1, 0) / SKIP_UNIT * SKIP_UNIT;
    for (; base < group->end; base += SPLIT - base % SPLIT) {
        Split split = {.base = base, .skipped = base % SPLIT};
        for (int i = 0, block = base / BLOCK_TOKENS; i < SPLIT_BLOCKS && block < blocks; i++, block++) {
            const int next = block + (SPLIT - split.skipped) / BLOCK_TOKENS;
            split.keys[i] = window_page(op, task, block);
            split.values[i] = split.keys[i] + cache->page_bytes;
            split.next_keys[i] = next < blocks ? window_page(op, task, next) - split.values[i] : 0;
        }
        add_split(cache, &split, all, 0, group->rows * heads);
    }
}

static void window_attend_task(const Op *op, const Batch *batch, int index) {
    WindowTask task;
    if (!find_window_task(op, batch, index, &task)) return;
    const PrefixGroup group = {&task.chunk, 1, task.chunk.count, task.chunk.start + task.chunk.count};
    attend_group(op, batch, &group, task.head, attend_window_splits);
}

// Writes to the ring those tokens that went to the scratch buffer and are among its last.
static void window_keep_task(const Op *op, const Batch *batch, int index) {
    WindowTask task;
    if (!find_window_task(op, batch, index, &task)) return;
    const int oldest = task.end - ((const Window *)op->weight)->ring_blocks * BLOCK_TOKENS;
    for (int row = task.chunk.first; row < task.chunk.first + task.chunk.count; row++) {
        const int position = batch->positions[row], block = position / BLOCK_TOKENS;
        if (position >= oldest && block >= task.first_scratch)
            write_key_and_value(op, row, task.head, position, ring_page(op, &task, block));
    }
}

const Kernel baton_window_store = {window_tasks, window_store_task};
const Kernel baton_window_attend = {window_tasks, window_attend_task};
const Kernel baton_window_keep = {window_tasks, window_keep_task};
