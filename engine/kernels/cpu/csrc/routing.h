// The MoE gate's second half: selects each token's top-k experts from the gate's logits.
#pragma once
#include "ops.h"
#include "vector.h"

enum { MASKED, OPEN, TAKEN };

// Marks the `wanted` highest OPEN entries as TAKEN. The first entry wins a tie, and NaN is safe.
static void take_top_k(const float *ranking, char *states, int count, int wanted) {
    while (wanted--) {
        int best = -1;
        for (int i = 0; i < count; i++)
            if (states[i] == OPEN && (best < 0 || ranking[i] > ranking[best])) best = i;
        states[best] = TAKEN;
    }
}

// Grouped top-k, as in DeepSeek-V3: a group's score is the sum of its two best experts' scores.
static void mask_groups(const Routing *routing, const float *ranking, char *states, int count) {
    const int members = count / routing->groups;
    float group_scores[routing->groups];
    char group_states[routing->groups];
    for (int group = 0; group < routing->groups; group++) {
        const int first = group * members;
        take_top_k(ranking + first, states + first, members, 2);
        group_scores[group] = 0, group_states[group] = OPEN;
        for (int i = first; i < first + members; i++)
            if (states[i] == TAKEN) group_scores[group] += ranking[i];
    }
    take_top_k(group_scores, group_states, routing->groups, routing->top_groups);
    for (int i = 0; i < count; i++) states[i] = group_states[i / members] == TAKEN ? OPEN : MASKED;
}

static void select_experts_row(const Op *op, int row) {
    const Routing *routing = &op->routing;
    const int count = op->inputs, top_k = routing->top_k;
    const float *logits = op->x + (size_t)row * count, max = max_of(logits, count);
    float scores[count], ranking[count], all = 0, taken = 0;
    char states[count];
    for (int i = 0; i < count; i++) {
        scores[i] = routing->bias ? 1 / (1 + expf(-logits[i])) : expf(logits[i] - max);
        ranking[i] = routing->bias ? scores[i] + routing->bias[i] : logits[i];
        states[i] = OPEN, all += scores[i];
    }
    if (routing->groups > 1) mask_groups(routing, ranking, states, count);
    take_top_k(ranking, states, count, top_k);

    float *experts = (float *)op->out + (size_t)row * op->outputs, *weights = experts + top_k;
    for (int i = 0, slot = 0; i < count; i++)
        if (states[i] == TAKEN) experts[slot] = i, weights[slot++] = scores[i], taken += scores[i];
    const float divisor = routing->normalize ? taken + 1e-20f : routing->bias ? 1 : all;
    for (int slot = 0; slot < top_k; slot++) weights[slot] = weights[slot] / divisor * op->scale;
}
