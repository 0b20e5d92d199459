// An expert's arithmetic, on weights in the GPU's layout. `reference/exact.py` is its specification.
//
// Inputs lie on a grid, so each short sum of codes times inputs is an exact integer, here and on the tensor cores.
// Everything after those sums repeats the GPU's float operations in the GPU's order.

#include "vectors.h"

enum { INTEGER = 1, OFFSET_K = 2, SIGNED_K = 3 };  // `WeightFormat.kernel`
enum {
    STRIP = 32,            // outputs whose weights lie together
    UNIT = 128,            // the most inputs in one unit of a strip
    PREFETCH_BYTES = 4096,
    LEAST_EXPONENT = 40,   // of a grid's largest value, as in `formats.py`
    MOST_EXPONENT = 220,
};

typedef struct {
    int32_t kind, bits, group;
    int32_t words;       // of one output in one unit
    int32_t depth;       // inputs in each exact sum
    int32_t grid_size, grid_bits;
    int32_t inputs, outputs;
    int32_t scale_bytes;  // of one scale
    int64_t data_stride, scale_stride;  // bytes from one strip to the next
    uint64_t data, scales;              // addresses, for an expert whose offset is 0
} Matrix;

// One row of inputs as integers. `sums` and `steps` have an entry for each exact sum.
typedef struct {
    int16_t *values;
    int32_t *sums;
    float *steps;
} Row;

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE uint16_t to_bfloat16(float value) {
    uint32_t bits = to_bits(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE float swiglu(float gate, float up) {
    const float round = 12582912.0f;  // adding it leaves an integer in the low bits
    float exponent = gate > 80.0f ? -80.0f : gate < -80.0f ? 80.0f : -gate;
    float shifted = fmaf(exponent, 1.44269504f, round);
    float whole = shifted - round;
    float rest = fmaf(whole, 2.12194440e-4f, fmaf(whole, -0.693359375f, exponent));
    float series = fmaf(rest, 8.33333377e-3f, 4.16666679e-2f);
    series = fmaf(series, rest, 0.166666672f);
    series = fmaf(series, rest, 0.5f);
    series = fmaf(series, rest, 1.0f);
    series = fmaf(series, rest, 1.0f);
    float power = from_bits((to_bits(shifted) + 127) << 23);
    return gate * up / fmaf(series, power, 1.0f);
}

// Rounds a row of bfloat16 to the matrix's grid. A run that is not finite gets a step that is not a number.
// A grid's `sum_bits` are left out: only the GPU's inputs have them, and those come rounded.
static void round_row(const Matrix *m, const uint16_t *restrict source, Row row) {
    const int size = m->grid_size;
    const int depth = m->depth;
    int16_t *restrict values = row.values;
    for (int first = 0; first < m->inputs; first += size) {
        int16_t peak = 0;
        for (int at = first; at < first + size; at++) {
            int16_t magnitude = source[at] & 0x7FFF;
            peak = magnitude > peak ? magnitude : peak;
        }
        int finite = peak >> 7 <= MOST_EXPONENT;
        uint32_t exponent = !finite ? MOST_EXPONENT : peak >> 7 < LEAST_EXPONENT ? LEAST_EXPONENT : peak >> 7;
        uint32_t round = (exponent + 24 - m->grid_bits) << 23 | 0x400000;
        for (int at = first; at < first + size; at++)
            values[at] = to_bits(from_bits((uint32_t)source[at] << 16) + from_bits(round)) - round;
        for (int start = first; start < first + size; start += depth) {
            int32_t sum = 0;
            for (int at = start; at < start + depth; at++) sum += values[at];
            row.sums[start / depth] = sum;
            row.steps[start / depth] = finite ? from_bits((exponent + 1 - m->grid_bits) << 23) : NAN;
        }
    }
}

// One unit's codes for LANES outputs, in the order of the inputs: codes[i] belongs to inputs 2i and 2i + 1.
INLINE void unpack(const int16_t *words, int unit, Pairs *codes, int bits, int stride) {
    Pairs low[4], high[4];
    if (bits == 4 || bits == 8) {
        int run = stride / 2;
        for (int first = 0; first < run; first += 4) {
            load_columns(words + 2 * first, stride, low);
            for (int column = 0; column < 4; column++) {
                Pairs *out = codes + first + column;
                if (bits == 8) {
                    out[0] = (Pairs)((Bits)low[column] << 8) >> 8;
                    out[run] = low[column] >> 8;
                } else {
                    for (int field = 0; field < 4; field++) out[field * run] = low[column] >> 4 * field & 15;
                }
            }
        }
        return;
    }
    int extra = bits - 4;
    for (int half = 0; half < 2; half++) {
        // Q5_K's high bits make one run over both units of a block.
        int other_unit = (half - unit % 2) * STRIP * stride;
        load_columns(words + 32 + (bits == 5 ? other_unit : 8 * half), stride, high);
        for (int column = 0; column < 4 && bits == 5; column++) high[column] >>= (int16_t)(unit % 2 * 8);
        for (int run = 0; run < 2; run++) {
            load_columns(words + 16 * run + 8 * half, stride, low);
            for (int column = 0; column < 4; column++)
                for (int field = 0; field < 4; field++) {
                    Pairs top = high[column] >> extra * (4 * run + field) & (int16_t)((1 << extra) - 1);
                    codes[32 * run + 8 * field + 4 * half + column] = (low[column] >> 4 * field & 15) | top << 4;
                }
        }
    }
}

// The sum of (code + bias) * input over the row's `index`th run of `depth` inputs. No step of it rounds.
INLINE Floats exact_sum(const Pairs *codes, Row row, int index, int depth, int bias) {
    const int16_t *inputs = row.values + index * depth;
    Ints sums[4] = {0};
    for (int first = 0; first < depth / 2; first += 4)
        for (int chain = 0; chain < 4; chain++)
            sums[chain] = add_products(sums[chain], codes[first + chain], inputs + 2 * (first + chain));
    return to_floats(sums[0] + sums[1] + sums[2] + sums[3] + bias * row.sums[index]) * row.steps[index];
}

// A K-quant's scale for one group: a signed byte of the unit's two words.
INLINE Floats group_scale(const uint32_t *own, int group) {
    Bits word = *(const Bits *)(own + group / 4 * STRIP);
    return to_floats((Ints)(word << (24 - group % 4 * 8)) >> 24);
}

// Adds one unit of one row to the totals of LANES outputs. `scales` points at the first output's first scale.
INLINE Floats add_unit(
    Floats total, const Pairs *codes, Row row, const Matrix *m, const char *scales, int unit, int sums,
    int kind, int bits, int depth
) {
    if (kind == INTEGER) {
        int group_shift = __builtin_ctz(m->group);
        for (int at = 0; at < sums; at++) {
            int index = unit * sums + at;
            const char *own = scales + (index * depth >> group_shift) * STRIP * m->scale_bytes;
            Floats scale = m->scale_bytes == 4 ? *(const Floats *)own
                                               : (Floats)(__builtin_convertvector(*(const Halves *)own, Bits) << 16);
            total = fused(exact_sum(codes + at * depth / 2, row, index, depth, bits == 4 ? -8 : 0), scale, total);
        }
        return total;
    }
    const uint32_t *block = (const uint32_t *)scales + unit / 2 * 5 * STRIP;
    const uint32_t *own = block + unit % 2 * 2 * STRIP;
    Bits whole = *(const Bits *)(block + 4 * STRIP);
    if (kind == SIGNED_K) {
        Floats scaled = {0};
        for (int at = 0; at < 8; at++)
            scaled = fused(exact_sum(codes + 8 * at, row, 8 * unit + at, 16, -32), group_scale(own, at), scaled);
        return fused(scaled, (Floats)whole, total);
    }
    Floats block_scale = from_halves(whole & 0xFFFF);
    Floats block_minimum = from_halves(whole >> 16);
    for (int at = 0; at < 4; at++) {
        int index = 4 * unit + at;
        Floats scale = group_scale(own, at) * block_scale;
        Floats base = scale * -128.0f - group_scale(own, at + 4) * block_minimum;
        Floats inputs = (Floats){0} + (float)row.sums[index] * row.steps[index];
        total = fused(inputs, base, fused(exact_sum(codes + 16 * at, row, index, 32, 128), scale, total));
    }
    return total;
}

INLINE void prefetch(const char *start, const char *end) {
    for (; start < end; start += 64) __builtin_prefetch(start, 0, 2);
}

INLINE const char *strip_data(const Matrix *m, int64_t offset, int strip) {
    return (const char *)(m->data + offset + strip * m->data_stride);
}

INLINE const char *strip_scales(const Matrix *m, int64_t offset, int strip) {
    return (const char *)(m->scales + offset + strip * m->scale_stride);
}

INLINE void multiply_as(
    const Matrix *m, int64_t offset, int strip, const char *end, const Row *rows, int count, float totals[][STRIP],
    int kind, int bits, int stride, int depth
) {
    const int16_t *words = (const int16_t *)strip_data(m, offset, strip);
    const char *scales = strip_scales(m, offset, strip);
    int unit_inputs = kind == INTEGER ? stride * 16 / bits : UNIT;
    for (int unit = 0; unit < m->inputs / unit_inputs; unit++)
        for (int lane = 0; lane < STRIP; lane += LANES, words += LANES * stride) {
            const char *ahead = (const char *)words + PREFETCH_BYTES;
            if (ahead < end) prefetch(ahead, ahead + 2 * LANES * stride);
            Pairs codes[UNIT / 2];
            unpack(words, unit, codes, bits, stride);
            for (int row = 0; row < count; row++) {
                Floats *total = (Floats *)(totals[row] + lane);
                const char *own = scales + lane * m->scale_bytes;
                *total = add_unit(*total, codes, rows[row], m, own, unit, unit_inputs / depth, kind, bits, depth);
            }
        }
}

// One strip of the expert at `offset` times some rows. Weights up to `end` are fetched ahead.
static void multiply(
    const Matrix *m, int64_t offset, int strip, const char *end, const Row *rows, int count, float totals[][STRIP]
) {
    memset(totals, 0, count * sizeof *totals);
// The usual layouts get loops of their own, with constant bounds.
#define AS(...) multiply_as(m, offset, strip, end, rows, count, totals, __VA_ARGS__)
    if (m->kind == SIGNED_K) AS(SIGNED_K, 6, 48, 16);
    else if (m->kind == OFFSET_K && m->bits == 4) AS(OFFSET_K, 4, 32, 32);
    else if (m->kind == OFFSET_K) AS(OFFSET_K, 5, 40, 32);
    else if (m->bits == 4 && m->words == 32 && m->depth == 128) AS(INTEGER, 4, 32, 128);
    else if (m->bits == 4 && m->words == 32 && m->depth == 32) AS(INTEGER, 4, 32, 32);
    else if (m->bits == 4) AS(INTEGER, 4, m->words, m->depth);
    else if (m->words == 64 && m->depth == 128) AS(INTEGER, 8, 64, 128);
    else if (m->words == 64 && m->depth == 32) AS(INTEGER, 8, 64, 32);
    else if (m->words == 32) AS(INTEGER, 8, 32, 32);
    else AS(INTEGER, 8, m->words, m->depth);
}
