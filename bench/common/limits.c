// Loops that only read memory, or only multiply. They share no code with the kernels.
#include <stddef.h>
#include <stdint.h>

typedef int64_t half_line __attribute__((vector_size(32)));

// Reads `streams` interleaved regions of `length` bytes each, prefetching `ahead` bytes ahead.
int64_t read_memory(const char *start, size_t length, size_t streams, size_t ahead) {
    half_line seen = {0};
    for (size_t at = 0; at < length; at += 64)
        for (size_t stream = 0; stream < streams; stream++) {
            const char *line = start + stream * length + at;
            __builtin_prefetch(line + ahead);
            seen ^= *(const half_line *)line ^ *(const half_line *)(line + 32);
        }
    return seen[0] ^ seen[1] ^ seen[2] ^ seen[3];
}

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#define SUMS 12  // enough to hide any latency, and few enough to stay in registers

typedef float lanes __attribute__((vector_size(LANES * 4)));

volatile float seed = 0.5f;

// Returns the floating-point operations done, with the fastest instruction for the type.
double multiply(size_t rounds, int is_bfloat16) {
    lanes sums[SUMS], factor = seed + (lanes){0};
    int depths = 1;
    _Pragma("GCC unroll 16") for (int i = 0; i < SUMS; i++) sums[i] = seed + (lanes){0};
#ifdef __AVX512BF16__
    depths += is_bfloat16;
    for (size_t round = 0; is_bfloat16 && round < rounds; round++)
        _Pragma("GCC unroll 16") for (int i = 0; i < SUMS; i++)
            __asm__ volatile("vdpbf16ps %1, %1, %0" : "+v"(sums[i]) : "v"(factor));
#endif
    for (size_t round = 0; depths == 1 && round < rounds; round++)
        _Pragma("GCC unroll 16") for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + factor;
    _Pragma("GCC unroll 16") for (int i = 1; i < SUMS; i++) sums[0] += sums[i];
    return sums[0][0] < 0 ? 0 : 2.0 * depths * LANES * SUMS * rounds;
}
