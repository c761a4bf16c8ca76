// Chooses each row's experts from its router logits.
#pragma once
#include "ops.h"
#include "vector.h"

enum { BARRED, OPEN, TAKEN };

// Takes the `wanted` highest of the open entries. The first wins a tie, and a NaN does no harm.
static void take_best(const float *merits, char *states, int count, int wanted) {
    while (wanted--) {
        int best = -1;
        for (int i = 0; i < count; i++)
            if (states[i] == OPEN && (best < 0 || merits[i] > merits[best])) best = i;
        states[best] = TAKEN;
    }
}

// A group of experts is as good as its best two together.
static void bar_weak_groups(const Routing *routing, const float *merits, char *states, int count) {
    const int members = count / routing->groups;
    float group_merits[routing->groups];
    char group_states[routing->groups];
    for (int group = 0; group < routing->groups; group++) {
        const int first = group * members;
        take_best(merits + first, states + first, members, 2);
        group_merits[group] = 0, group_states[group] = OPEN;
        for (int i = first; i < first + members; i++)
            if (states[i] == TAKEN) group_merits[group] += merits[i];
    }
    take_best(group_merits, group_states, routing->groups, routing->chosen_groups);
    for (int i = 0; i < count; i++) states[i] = group_states[i / members] == TAKEN ? OPEN : BARRED;
}

static void route_row(const Op *op, int row) {
    const Routing *routing = &op->routing;
    const int count = op->inputs, chosen = routing->chosen;
    const float *logits = op->x + (size_t)row * count, peak = max_of(logits, count);
    float scores[count], merits[count], all = 0, taken = 0;
    char states[count];
    for (int i = 0; i < count; i++) {
        scores[i] = routing->bias ? 1 / (1 + expf(-logits[i])) : expf(logits[i] - peak);
        merits[i] = routing->bias ? scores[i] + routing->bias[i] : logits[i];
        states[i] = OPEN, all += scores[i];
    }
    if (routing->groups > 1) bar_weak_groups(routing, merits, states, count);
    take_best(merits, states, count, chosen);

    float *experts = (float *)op->out + (size_t)row * op->outputs, *weights = experts + chosen;
    for (int i = 0, slot = 0; i < count; i++)
        if (states[i] == TAKEN) experts[slot] = i, weights[slot++] = scores[i], taken += scores[i];
    const float divisor = routing->normalize ? taken + 1e-20f : routing->bias ? 1 : all;
    for (int slot = 0; slot < chosen; slot++) weights[slot] = weights[slot] / divisor * op->scale;
}
