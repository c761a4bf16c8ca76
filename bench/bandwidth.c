// Reads memory and does nothing else. It shares no code with the kernels that it is a limit for.
#include <stddef.h>
#include <stdint.h>

typedef int64_t half_line __attribute__((vector_size(32)));

// Reads `length` bytes from each of `streams` stretches at once, prefetching `ahead` bytes on.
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
