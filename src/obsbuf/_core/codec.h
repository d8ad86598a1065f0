/* The lossless codec for frames. docs/formats.md has its bytes.

   Frames are kept in chains: a key frame, and then a patch for each later frame, with the bytes in
   which it differs from the one before. So a frame is a chain's bytes up to some end. A key frame is
   raw, or a patch in which each pixel is compared with the one to its left. */
#pragma once
#include "kernels.h"

enum {
    GROUP_BYTES = 512,                  /* a patch covers a frame in groups of this size */
    SLACK_BYTES = GROUP_BYTES + 2 * 64, /* how far past the end of a patch memory may be touched */
    MARGIN_BYTES = 64,                  /* zeros before a frame that is to be encoded */
    MAX_PIXEL_BYTES = 8,
    MAX_FRAME_BYTES = 1 << 27,
};

typedef struct {
    ptrdiff_t bytes, pixel; /* of a frame, and of one pixel */
} Codec;

INLINE bool is_a_codec(Codec codec) {
    return codec.bytes > 0 && codec.bytes <= MAX_FRAME_BYTES && codec.pixel > 0 && codec.pixel <= MAX_PIXEL_BYTES;
}

/* Frames are encoded and decoded in memory of this size. */
INLINE ptrdiff_t room_for(Codec codec) { return (codec.bytes + GROUP_BYTES - 1) / GROUP_BYTES * GROUP_BYTES; }
INLINE ptrdiff_t largest_key(Codec codec) { return 1 + codec.bytes; }

typedef struct {
    ptrdiff_t bytes, key_bytes, patches;
} Chain;

/* Both write up to `largest_key` and the slack, and return the size. A frame has its margin, and
   zeros up to its room. `encode_patch` gives 0 if it would pass `limit`, or if a key is better. */
ptrdiff_t encode_key(Codec codec, char *out, const char *frame);
ptrdiff_t encode_patch(Codec codec, char *out, const char *frame, const char *previous, Chain chain, ptrdiff_t limit);

/* It goes on from the last frame that it gave, if the next is later in the same chain. */
typedef struct {
    char *frame; /* with room */
    const char *start;
    Chain chain;
} Decoder;

/* The frame, until the next call. Any bytes are safe, also while they change, if the slack after
   them can be read. No bytes at all stand for zeros. */
const char *decode(Codec codec, Decoder *decoder, const char *start, ptrdiff_t bytes);

void choose_codec(bool avx2);
