// Cuts a step's sequences into pieces, and bundles the pieces that begin with the same blocks.
#pragma once
#include <stdlib.h>

#include "pages.h"

#define RANGE_BLOCKS 16
#define RANGE (RANGE_BLOCKS * BLOCK_TOKENS)
#define BUNDLE_ROWS 32

// With some heads, it makes one task of attention.
typedef struct {
    const Piece *pieces;
    int count, rows;
    int end;  // past its last position
} Bundle;

// Whether all rows of both see the whole of the range at `base`, in the same blocks.
INLINE int share_range(const Piece *a, const Piece *b, int base) {
    const int block = base / BLOCK_TOKENS;
    return base + RANGE <= MIN(a->start, b->start) &&
           !memcmp(a->table + block, b->table + block, RANGE_BLOCKS * sizeof *a->table);
}

// Like words in a dictionary, so that those with most in common are neighbours.
static int by_blocks(const void *left, const void *right) {
    const Piece *a = left, *b = right;
    const int ranges = MIN(a->start, b->start) / RANGE;
    const int order = memcmp(a->table, b->table, ranges * RANGE_BLOCKS * sizeof *a->table);
    return order ?: a->start - b->start ?: a->first - b->first;
}

static int cut_pieces(const Batch *batch, Piece *pieces) {
    int count = 0;
    for (int i = 0; i < batch->sequences; i++) {
        const int32_t end = batch->starts[i + 1], *table = batch->tables + batch->table_starts[i];
        for (int row = batch->starts[i]; row < end; row += PIECE_ROWS)
            pieces[count++] = (Piece){row, MIN(PIECE_ROWS, end - row), batch->positions[row], table};
    }
    qsort(pieces, count, sizeof *pieces, by_blocks);
    return count;
}

// Pieces that share a prefix make at least `parts` bundles, or threads would stand idle. Those
// then run at the same time, so the prefix still comes from memory once.
static int make_bundles(const Piece *pieces, int count, int parts, Bundle *bundles) {
    int made = 0;
    for (int first = 0, end; first < count; first = end) {
        int rows = pieces[first].count;
        for (end = first + 1; end < count && share_range(&pieces[first], &pieces[end], 0); end++)
            rows += pieces[end].count;
        const int most = MIN(BUNDLE_ROWS, CEIL_DIV(rows, parts));
        for (const Piece *piece = &pieces[first]; piece < &pieces[end]; piece++) {
            const int is_full = piece->count == PIECE_ROWS;  // and so bound by arithmetic already
            if (piece == &pieces[first] || is_full || bundles[made - 1].rows + piece->count > most)
                bundles[made++] = (Bundle){.pieces = piece};
            Bundle *bundle = &bundles[made - 1];
            bundle->count++, bundle->rows += piece->count;
            bundle->end = MAX(bundle->end, piece->start + piece->count);
        }
    }
    return made;
}
