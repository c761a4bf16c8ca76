// AVX2's micro-kernel for 4-bit `Scaled` matrices and rows from `digits.h`. Its 16-bit sums have
// room for runs of 64 INT4 levels, or of 32 E2M1 levels, which go from 0 to 24.
#pragma once
#include "digits.h"

#if HAS_DIGITS && LANES == 8
// With several rows, the first keeps the levels that it unpacks, and the later ones load them.
enum { LONE_ROW, FIRST_ROW, LATER_ROW };

static const struct {
    _Alignas(32) uint8_t low_nibbles[32], e2m1_levels[32];
    int16_t digit_values[DIGITS][16];
} DIGIT_CONSTANTS = {
    {[0 ... 31] = 0x0f},
    {E2M1_LEVELS, E2M1_LEVELS},
    {{[0 ... 15] = 1}, {[0 ... 15] = 1 << 7}, {[0 ... 15] = 1 << 14}},
};

// Multiplies one row by the run, a panel at a time. It is in assembly because it needs all 16
// registers, and GCC's version spills and takes 50% longer. A panel is two vectors, a and b.
//
// ymm0 to 5: 16-bit sums, for each vector and digit    ymm10, 11: the previous panel's 32-bit sums
// ymm6 to 9: levels, of this step and the next         ymm12: the nibbles' mask
// ymm13: E2M1's levels, or in INT4 scratch             ymm14, 15: scratch
//
// The CPU looks too few instructions ahead to hide latencies here. So levels are unpacked a step
// early, and a panel is added to the totals once the next one has begun.
INLINE void multiply_digits_row(int element, int depth, int pass, const Run *run, const float *x,
                                __m256i *kept, float *totals) {
    const char *lines = run->panels;
    __asm__ volatile(
        // Unpacks a step of a panel, the even or the odd depths of eight, into levels of a byte each.
        ".macro unpack panel, step, a, b\n"
        "  .if %c[pass] == %c[later]\n"
        "    vmovdqa (\\panel * %c[steps] + \\step) * 64(%[kept]), \\a\n"
        "    vmovdqa (\\panel * %c[steps] + \\step) * 64 + 32(%[kept]), \\b\n"
        "  .else\n"
        "    .if \\step & 1\n"
        "      vmovdqu \\step * 32 - 32(%[lines]), \\a\n"
        "      vmovdqu \\step * 32(%[lines]), \\b\n"
        "      vpsrld $4, \\a, \\a; vpsrld $4, \\b, \\b\n"
        "      vpand %%ymm12, \\a, \\a; vpand %%ymm12, \\b, \\b\n"
        "    .else\n"
        "      prefetcht1 \\step * 32(%[lines], %[ahead])\n"
        "      vpand \\step * 32(%[lines]), %%ymm12, \\a\n"
        "      vpand \\step * 32 + 32(%[lines]), %%ymm12, \\b\n"
        "    .endif\n"
        "    .if %c[is_e2m1]\n"
        "      vpshufb \\a, %%ymm13, \\a; vpshufb \\b, %%ymm13, \\b\n"
        "    .endif\n"
        "    .if %c[pass] == %c[first]\n"
        "      vmovdqa \\a, (\\panel * %c[steps] + \\step) * 64(%[kept])\n"
        "      vmovdqa \\b, (\\panel * %c[steps] + \\step) * 64 + 32(%[kept])\n"
        "    .endif\n"
        "  .endif\n"
        ".endm\n"
        ".macro add_digit digit, a, b, sum_a, sum_b\n"
        "  vbroadcastss .Lstep * 16 + \\digit * 4(%[x]), %%ymm14\n"
        "  .if .Lstep\n"
        "    vpmaddubsw %%ymm14, \\a, %%ymm15; vpmaddubsw %%ymm14, \\b, %%ymm14\n"
        "    vpaddw %%ymm15, \\sum_a, \\sum_a; vpaddw %%ymm14, \\sum_b, \\sum_b\n"
        "  .else\n"
        "    vpmaddubsw %%ymm14, \\a, \\sum_a; vpmaddubsw %%ymm14, \\b, \\sum_b\n"
        "  .endif\n"
        ".endm\n"
        ".macro join_digits low, middle, high, whole\n"
        "  vpmaddwd 64(%[constants]), \\low, \\low\n"
        "  vpmaddwd 96(%[constants]), \\middle, \\middle\n"
        "  vpmaddwd 128(%[constants]), \\high, \\high\n"
        "  vpaddd \\low, \\middle, \\whole; vpaddd \\high, \\whole, \\whole\n"
        ".endm\n"
        ".macro scale_whole at, whole\n"
        "  .if %c[is_e2m1]\n"
        "    vfmadd213ps %%ymm15, %%ymm14, \\whole\n"
        "  .else\n"
        "    vmulps \\at(%[zeros]), %%ymm15, %%ymm13\n"
        "    vfmadd213ps %%ymm13, %%ymm14, \\whole\n"
        "  .endif\n"
        ".endm\n"
        ".macro add_whole at, whole\n"
        "  vmovups \\at(%[scales]), %%ymm14\n"
        "  vfmadd213ps \\at(%[totals]), %%ymm14, \\whole\n"
        "  vmovups \\whole, \\at(%[totals])\n"
        ".endm\n"
        // Adds the previous panel to the totals, in three stages.
        ".macro finish stage\n"
        "  .if \\stage == 1\n"
        "    vcvtdq2ps %%ymm10, %%ymm10; vcvtdq2ps %%ymm11, %%ymm11\n"
        "  .elseif \\stage == 2\n"
        "    vbroadcastss 4 * %c[run_scale](%[x]), %%ymm14\n"
        "    vbroadcastss 4 * %c[minus_sum](%[x]), %%ymm15\n"
        "    scale_whole .Lpanel*64-64, %%ymm10; scale_whole .Lpanel*64-32, %%ymm11\n"
        "  .elseif \\stage == 3\n"
        "    add_whole .Lpanel*64-64, %%ymm10; add_whole .Lpanel*64-32, %%ymm11\n"
        "  .endif\n"
        ".endm\n"
        ".macro take_step a, b, next_a, next_b\n"
        "  .if .Lstep < %c[steps] - 1\n"
        "    unpack .Lpanel, (.Lstep+1), \\next_a, \\next_b\n"
        "  .elseif .Lpanel < 3\n"
        "    add %[apart], %[lines]\n"
        "    unpack (.Lpanel+1), 0, \\next_a, \\next_b\n"
        "  .endif\n"
        "  add_digit 0, \\a, \\b, %%ymm0, %%ymm3\n"
        "  add_digit 1, \\a, \\b, %%ymm1, %%ymm4\n"
        "  add_digit 2, \\a, \\b, %%ymm2, %%ymm5\n"
        "  .set .Lstep, .Lstep + 1\n"
        "  .if .Lpanel\n"
        "    finish .Lstep\n"
        "  .endif\n"
        ".endm\n"

        "vmovdqa (%[constants]), %%ymm12; vmovdqa 32(%[constants]), %%ymm13\n"
        "unpack 0, 0, %%ymm6, %%ymm7\n"
        ".set .Lpanel, 0\n"
        ".rept 4\n"
        "  .set .Lstep, 0\n"
        "  .rept %c[steps] / 2\n"
        "    take_step %%ymm6, %%ymm7, %%ymm8, %%ymm9\n"
        "    take_step %%ymm8, %%ymm9, %%ymm6, %%ymm7\n"
        "  .endr\n"
        "  join_digits %%ymm0, %%ymm1, %%ymm2, %%ymm10\n"
        "  join_digits %%ymm3, %%ymm4, %%ymm5, %%ymm11\n"
        "  .set .Lpanel, .Lpanel + 1\n"
        ".endr\n"
        "finish 1; finish 2; finish 3\n"
        ".irp name, unpack, add_digit, join_digits, scale_whole, add_whole, finish, take_step\n"
        "  .purgem \\name\n"
        ".endr\n"
        : [lines] "+&r"(lines)
        : [x] "r"(x), [kept] "r"(kept), [totals] "r"(totals), [scales] "r"(run->scales),
          [zeros] "r"(run->zeros), [ahead] "r"(run->ahead), [apart] "r"(run->panel_bytes),
          [constants] "r"(&DIGIT_CONSTANTS), [steps] "i"(depth / 4), [is_e2m1] "i"(element == E2M1),
          [pass] "i"(pass), [first] "i"(FIRST_ROW), [later] "i"(LATER_ROW),
          [run_scale] "i"(RUN_SCALE), [minus_sum] "i"(MINUS_SUM)
        : "memory", "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",
          "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
}

INLINE void multiply_digits(int element, int depth, int rows, const Run *run, const float *x,
                            float totals[][GROUP_COLUMNS]) {
    __m256i kept[GROUP * LONGEST_RUN / 4 * PARTS];
    // Two loops of 64 depths overflow the cache of decoded instructions, which only many rows repay.
    if (rows <= (depth == 64 ? 8 : 1)) {
        for (int r = 0; r < rows; r++)
            multiply_digits_row(element, depth, LONE_ROW, run, x + r * depth, kept, totals[r]);
        return;
    }
    multiply_digits_row(element, depth, FIRST_ROW, run, x, kept, totals[0]);
    for (int r = 1; r < rows; r++)
        multiply_digits_row(element, depth, LATER_ROW, run, x + r * depth, kept, totals[r]);
}
#endif
