// Checksums and copies of KV heads. There are no includes, so NVRTC needs no CUDA headers.
// A pool is an origin and a stride between blocks. Every size and offset counts 16-byte vectors.

typedef unsigned long long u64;

struct alignas(16) Vector {
  u64 low, high;
};

// A thread block takes one tile at a time. kernels.py sizes its grids by the same numbers.
constexpr unsigned THREADS = 256, LOADS = 4, TILE = THREADS * LOADS, WARP = 32;

// SplitMix64's output function. It is one-to-one, so damage within one word always shows.
__device__ __forceinline__ u64 mix(u64 word, u64 position) {
  word += (position + 1) * 0x9E3779B97F4A7C15ull;
  word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9ull;
  word = (word ^ (word >> 27)) * 0x94D049BB133111EBull;
  return word ^ (word >> 31);
}

// All of a thread's loads are issued before any is used, which hides their latency.
__device__ __forceinline__ void load(Vector (&held)[LOADS], const Vector* run, u64 first,
                                     u64 size) {
#pragma unroll
  for (unsigned i = 0; i < LOADS; i++) {
    u64 at = first + i * THREADS;
    held[i] = at < size ? run[at] : Vector{0, 0};
  }
}

// Only thread 0 gets the total.
__device__ __forceinline__ u64 add_across_threads(u64 sum) {
  __shared__ u64 warps[THREADS / WARP];
  for (unsigned distance = WARP / 2; distance > 0; distance /= 2)
    sum += __shfl_down_sync(0xFFFFFFFFu, sum, distance);
  if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = sum;
  __syncthreads();
  if (threadIdx.x == 0)
    for (unsigned warp = 1; warp < THREADS / WARP; warp++) sum += warps[warp];
  __syncthreads();  // the next tile reuses `warps`
  return sum;
}

// A head's checksum is the sum of its mixed words, so tiles may add to it in any order.
// `sums` is [count, heads], and starts as zeros.
extern "C" __global__ void __launch_bounds__(THREADS)
    checksum_heads(const Vector* pool, u64 stride, const u64* blocks, u64 count, u64 heads,
                   u64 size, u64* sums) {
  unsigned tiles = (size + TILE - 1) / TILE;
  for (unsigned tile = blockIdx.x; tile < count * heads * tiles; tile += gridDim.x) {
    unsigned head = tile / tiles;
    u64 block = blocks[head / (unsigned)heads];
    u64 first = (u64)(tile % tiles) * TILE + threadIdx.x, sum = 0;
    Vector held[LOADS];
    load(held, pool + block * stride + head % (unsigned)heads * size, first, size);
#pragma unroll
    for (unsigned i = 0; i < LOADS; i++) {
      u64 at = first + i * THREADS;
      if (at < size) sum += mix(held[i].low, 2 * at) + mix(held[i].high, 2 * at + 1);
    }
    sum = add_across_threads(sum);
    if (threadIdx.x == 0) atomicAdd(sums + head, sum);
  }
}

// Neighbouring heads are contiguous, so each block has one run of `size` to copy.
// `blocks` is [2, count]: those of the source, then those of the target.
extern "C" __global__ void __launch_bounds__(THREADS)
    copy_heads(const Vector* source, u64 source_stride, Vector* target, u64 target_stride,
               const u64* blocks, u64 count, u64 size) {
  unsigned tiles = (size + TILE - 1) / TILE;
  for (unsigned tile = blockIdx.x; tile < count * tiles; tile += gridDim.x) {
    unsigned pair = tile / tiles;
    u64 first = (u64)(tile % tiles) * TILE + threadIdx.x;
    Vector* run = target + blocks[count + pair] * target_stride;
    Vector held[LOADS];
    load(held, source + blocks[pair] * source_stride, first, size);
#pragma unroll
    for (unsigned i = 0; i < LOADS; i++) {
      u64 at = first + i * THREADS;
      if (at < size) run[at] = held[i];
    }
  }
}
