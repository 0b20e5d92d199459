// The few vector operations that differ between processors. A lane is one output of a matrix.

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512VNNI__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#if LANES > 4
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int16_t Pairs __attribute__((vector_size(4 * LANES)));  // two 16-bit values in each lane
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2)));

INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// a * b + c, rounded once.
INLINE Floats fused(Floats a, Floats b, Floats c) {
#if LANES == 16
    return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8
    return _mm256_fmadd_ps(a, b, c);
#else
    for (int lane = 0; lane < LANES; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
#endif
}

// Adds to each lane the products of its two codes with the same two inputs.
INLINE Ints add_products(Ints sums, Pairs codes, const int16_t *inputs) {
    int32_t both;
    memcpy(&both, inputs, sizeof both);
#if LANES == 16
    return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)codes, _mm512_set1_epi32(both));
#elif LANES == 8
    return sums + (Ints)_mm256_madd_epi16((__m256i)codes, _mm256_set1_epi32(both));
#else
    Ints first = (Ints)((Bits)codes << 16) >> 16;
    Ints second = (Ints)codes >> 16;
    return sums + first * (int16_t)both + second * (both >> 16);
#endif
}

// Reads eight words of each of LANES rows. Lane r of columns[c] gets words 2c and 2c + 1 of row r.
INLINE void load_columns(const int16_t *words, int stride, Pairs columns[4]) {
#if LANES > 4
#define ROW(row) _mm_loadu_si128((const __m128i *)(words + (row) * stride))
#if LANES == 16
#define INSERT _mm512_inserti32x4
#define GATHER(r) INSERT(INSERT(INSERT(_mm512_castsi128_si512(ROW(r)), ROW(r + 4), 1), ROW(r + 8), 2), ROW(r + 12), 3)
#define UNPACK(how) _mm512_unpack##how
    typedef __m512i Raw;
#else
#define GATHER(r) _mm256_inserti128_si256(_mm256_castsi128_si256(ROW(r)), ROW(r + 4), 1)
#define UNPACK(how) _mm256_unpack##how
    typedef __m256i Raw;
#endif
    Raw rows[4] = {GATHER(0), GATHER(1), GATHER(2), GATHER(3)};
    Raw low[2] = {UNPACK(lo_epi32)(rows[0], rows[1]), UNPACK(lo_epi32)(rows[2], rows[3])};
    Raw high[2] = {UNPACK(hi_epi32)(rows[0], rows[1]), UNPACK(hi_epi32)(rows[2], rows[3])};
    columns[0] = (Pairs)UNPACK(lo_epi64)(low[0], low[1]);
    columns[1] = (Pairs)UNPACK(hi_epi64)(low[0], low[1]);
    columns[2] = (Pairs)UNPACK(lo_epi64)(high[0], high[1]);
    columns[3] = (Pairs)UNPACK(hi_epi64)(high[0], high[1]);
#else
    for (int column = 0; column < 4; column++)
        for (int row = 0; row < LANES; row++)
            memcpy((int32_t *)&columns[column] + row, words + row * stride + 2 * column, 4);
#endif
}

// The float16 in the low bits of each lane.
INLINE Floats from_halves(Bits halves) {
    Ints exponent = (Ints)(halves >> 10 & 31);
    Ints subnormal = exponent == 0;  // all ones where it holds
    Ints digits = (Ints)(halves & 1023) | (~subnormal & 1024);
    Ints power = (exponent - subnormal + 102) << 23 | ((exponent == 31) & 0x7F800000);
    return to_floats(digits) * (Floats)((Bits)power | halves >> 15 << 31);
}
