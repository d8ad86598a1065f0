/* A patch lists the bytes of an XOR that are not zero. In each group, a byte marks the lines of 64 bytes
   that have any, a byte for each of those marks its words, and a byte for each of those marks its bytes. */
#include "codec.h"

enum { RAW_KEY = 0, PATCHED_KEY = 1 };
/* A frame costs as much to decode as its chain is long. Past FEW_PATCHES, only small ones go on. */
enum { FEW_PATCHES = 15, MOST_PATCHES = 63 };

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
#define LITTLE_ENDIAN_WORD __builtin_bswap64
#else
#define LITTLE_ENDIAN_WORD
#endif

INLINE uint64_t load(const char *at) {
    uint64_t word;
    memcpy(&word, at, 8);
    return LITTLE_ENDIAN_WORD(word);
}

INLINE void store(char *at, uint64_t word) { memcpy(at, &(uint64_t){LITTLE_ENDIAN_WORD(word)}, 8); }

#ifdef __GNUC__
#define count_bits __builtin_popcountll
#define lowest_bit __builtin_ctzll
#else
INLINE int count_bits(uint64_t bits) { return bits ? (int)__popcnt64(bits) : 0; }
INLINE int lowest_bit(uint64_t bits) { return count_bits(~bits & (bits - 1)); }
#endif

/* A bit for each byte that is not zero. */
INLINE unsigned marks_of(uint64_t word) {
    const uint64_t low = UINT64_C(0x7f7f7f7f7f7f7f7f);
    return (unsigned)(((((word & low) + low) | word) & ~low) * UINT64_C(0x0002040810204081) >> 56);
}

/* The three steps that each instruction set does in its own way. */
typedef uint64_t Compare(uint8_t marks[64], const char *group, const char *other); /* returns the words that differ */
typedef void Squeeze(char *out, uint64_t word, unsigned marks);                     /* may write all 8 bytes */
typedef uint64_t Expand(const char *in, unsigned marks);                            /* may read all 8 */

static inline uint64_t compare_portable(uint8_t marks[64], const char *group, const char *other) {
    uint64_t words = 0;
    for (int line = 0; line < 64; line += 8) {
        if (!memcmp(group + 8 * line, other + 8 * line, 64)) continue;
        for (int i = line; i < line + 8; i++) marks[i] = (uint8_t)marks_of(load(group + 8 * i) ^ load(other + 8 * i));
        words |= (uint64_t)marks_of(load((const char *)marks + line)) << line;
    }
    return words;
}

static inline void squeeze_portable(char *out, uint64_t word, unsigned marks) {
    for (int i = 0; i < 8; i++, word >>= 8) *out = (char)word, out += marks >> i & 1;
}

static inline uint64_t expand_portable(const char *in, unsigned marks) {
    uint64_t word = 0;
    for (; marks; marks &= marks - 1) word |= (uint64_t)(uint8_t)*in++ << 8 * lowest_bit(marks);
    return word;
}

INLINE ptrdiff_t write_patch(char *out, const char *frame, const char *other, ptrdiff_t room, ptrdiff_t limit, Compare compare, Squeeze squeeze) {
    char *at = out;
    for (const char *end = frame + room; frame < end && at - out <= limit; frame += GROUP_BYTES, other += GROUP_BYTES) {
        _Alignas(64) uint8_t marks[64];
        uint64_t words = compare(marks, frame, other);
        unsigned lines = marks_of(words);
        *at++ = (char)lines;
        squeeze(at, words, lines);
        char *mark = at + count_bits(lines);
        for (at = mark + count_bits(words); words; words &= words - 1) {
            int word = lowest_bit(words);
            squeeze(at, load(frame + 8 * word) ^ load(other + 8 * word), marks[word]);
            at += count_bits(marks[word]);
            *mark++ = (char)marks[word];
        }
    }
    return at - out <= limit ? at - out : 0;
}

/* Each byte that steers is read once, as it may change at any time. Returns where the patch ends. */
INLINE const char *apply_patch(char *frame, ptrdiff_t room, const char *in, const char *end, Expand expand) {
    for (char *last = frame + room; frame < last && in < end; frame += GROUP_BYTES) {
        unsigned lines = *(const volatile uint8_t *)in++;
        uint64_t words = expand(in, lines);
        const volatile uint8_t *mark = (const volatile uint8_t *)in + count_bits(lines);
        for (in += count_bits(lines) + count_bits(words); words; words &= words - 1) {
            char *word = frame + 8 * lowest_bit(words);
            unsigned marks = *mark++;
            store(word, load(word) ^ expand(in, marks));
            in += count_bits(marks);
        }
    }
    return in;
}

static ptrdiff_t write_portable(char *out, const char *frame, const char *other, ptrdiff_t room, ptrdiff_t limit) {
    return write_patch(out, frame, other, room, limit, compare_portable, squeeze_portable);
}

static const char *apply_portable(char *frame, ptrdiff_t room, const char *in, const char *end) {
    return apply_patch(frame, room, in, end, expand_portable);
}

/* XORs each pixel with the one to its left, from left to right. */
static void spread_portable(char *frame, ptrdiff_t room, ptrdiff_t pixel) {
    uint64_t previous = 0;
    for (char *at = frame; at < frame + room; at += 8) {
        uint64_t word = load(at) ^ previous >> (64 - 8 * pixel);
        for (ptrdiff_t shift = 8 * pixel; shift < 64; shift *= 2) word ^= word << shift;
        store(at, previous = word);
    }
}

static struct {
    ptrdiff_t (*write)(char *out, const char *frame, const char *other, ptrdiff_t room, ptrdiff_t limit);
    const char *(*apply)(char *frame, ptrdiff_t room, const char *in, const char *end);
    void (*spread)(char *frame, ptrdiff_t room, ptrdiff_t pixel);
} patches = {write_portable, apply_portable, spread_portable};

#ifdef AVX2
/* For each byte of marks, the shuffle. A place with its top bit set gives a zero. */
static uint64_t squeezes[256], expands[256];

AVX2 static inline uint64_t shuffled(__m128i word, const uint64_t *order) {
    return (uint64_t)_mm_cvtsi128_si64(_mm_shuffle_epi8(word, _mm_loadl_epi64((const __m128i *)order)));
}

AVX2 static inline uint32_t differences(const void *one, const void *other) {
    return ~(uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256(one), _mm256_loadu_si256(other)));
}

AVX2 static inline uint64_t compare_avx2(uint8_t marks[64], const char *group, const char *other) {
    static const char zeros[32];
    for (int i = 0; i < 16; i++) memcpy(marks + 4 * i, &(uint32_t){differences(group + 32 * i, other + 32 * i)}, 4);
    return differences(marks, zeros) | (uint64_t)differences(marks + 32, zeros) << 32;
}

AVX2 static inline void squeeze_avx2(char *out, uint64_t word, unsigned marks) { store(out, shuffled(_mm_cvtsi64_si128((long long)word), &squeezes[marks])); }
AVX2 static inline uint64_t expand_avx2(const char *in, unsigned marks) { return shuffled(_mm_loadl_epi64((const __m128i *)in), &expands[marks]); }

AVX2 static ptrdiff_t write_avx2(char *out, const char *frame, const char *other, ptrdiff_t room, ptrdiff_t limit) {
    return write_patch(out, frame, other, room, limit, compare_avx2, squeeze_avx2);
}

AVX2 static const char *apply_avx2(char *frame, ptrdiff_t room, const char *in, const char *end) {
    return apply_patch(frame, room, in, end, expand_avx2);
}

AVX2 static void spread_avx2(char *frame, ptrdiff_t room, ptrdiff_t pixel) {
    _Alignas(16) int8_t orders[5][16]; /* four shifts, and the last pixel of the previous 16 bytes, repeated */
    for (int i = 0; i < 16; i++) {
        for (int n = 0; n < 4; n++) orders[n][i] = (int8_t)(i - (pixel << n));
        orders[4][i] = (int8_t)(16 - pixel + i % (int)pixel);
    }
    __m128i previous = _mm_setzero_si128();
    for (__m128i *at = (__m128i *)frame; (char *)at < frame + room; at++) {
        __m128i bytes = _mm_loadu_si128(at);
        for (int n = 0; n < 4; n++) bytes = _mm_xor_si128(bytes, _mm_shuffle_epi8(bytes, _mm_load_si128((__m128i *)orders[n])));
        _mm_storeu_si128(at, previous = _mm_xor_si128(bytes, _mm_shuffle_epi8(previous, _mm_load_si128((__m128i *)orders[4]))));
    }
}
#endif

void choose_codec(bool avx2) {
#ifdef AVX2
    if (!avx2) return;
    patches.write = write_avx2, patches.apply = apply_avx2, patches.spread = spread_avx2;
    for (unsigned marks = 0; marks < 256; marks++)
        for (uint64_t byte = 0, kept = 0; byte < 8; byte++) {
            expands[marks] |= (marks >> byte & 1 ? kept : 0x80) << 8 * byte;
            if (marks >> byte & 1) squeezes[marks] |= byte << 8 * kept++;
        }
#endif
}

/* A patch must save an eighth, to be worth decoding. */
ptrdiff_t encode_key(Codec codec, char *out, const char *frame) {
    ptrdiff_t bytes = patches.write(out + 1, frame, frame - codec.pixel, room_for(codec), codec.bytes - codec.bytes / 8);
    *out = bytes ? PATCHED_KEY : RAW_KEY;
    if (!bytes) memcpy(out + 1, frame, (size_t)(bytes = codec.bytes));
    return 1 + bytes;
}

/* The chain's key stands in for the size that this frame would have as one. */
ptrdiff_t encode_patch(Codec codec, char *out, const char *frame, const char *previous, Chain chain, ptrdiff_t limit) {
    bool is_short = chain.patches < (chain.bytes - chain.key_bytes < codec.bytes / 2 ? MOST_PATCHES : FEW_PATCHES);
    ptrdiff_t key_bytes = MIN_OF(chain.key_bytes, codec.bytes);
    return chain.bytes && is_short ? patches.write(out, frame, previous, room_for(codec), MIN_OF(limit, key_bytes - key_bytes / 4)) : 0;
}

const char *decode(Codec codec, Decoder *decoder, const char *start, ptrdiff_t bytes) {
    char *frame = decoder->frame;
    Chain *chain = &decoder->chain;
    ptrdiff_t room = room_for(codec);
    if (decoder->start != start || !chain->bytes || chain->bytes > bytes) {
        for (ptrdiff_t at = 0; at < MIN_OF(bytes, 1 << 13); at += 64) PREFETCH(start + at);
        bool is_raw = bytes >= largest_key(codec) && *start == RAW_KEY;
        ptrdiff_t key_bytes = is_raw ? largest_key(codec) : 0;
        decoder->start = start;
        if (is_raw && bytes == key_bytes) return *chain = (Chain){0}, start + 1;
        if (is_raw) memcpy(frame, start + 1, (size_t)codec.bytes);
        memset(frame + is_raw * codec.bytes, 0, (size_t)(room - is_raw * codec.bytes));
        if (bytes && !is_raw) {
            key_bytes = patches.apply(frame, room, start + 1, start + bytes) - start;
            patches.spread(frame, room, codec.pixel);
        }
        *chain = (Chain){key_bytes, key_bytes, 0};
    }
    for (; chain->bytes < bytes; chain->patches++) chain->bytes = patches.apply(frame, room, start + chain->bytes, start + bytes) - start;
    return frame;
}
