/* The memory of a compressed track, and its writer.

   Each lane has a circle of segments, which it fills in turn. Those from `oldest` on hold chains that
   a stored step may need, and the rest have been given back to the system. The circle grows when the
   writer comes round to `oldest`.

   All else that the writer knows follows from the newest published handle. So a refused step, or a
   killed writer, leaves nothing to undo: the next one writes over the same bytes. */
#include "store.h"

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

enum { MOST_REFUNDED = 1 << 26 }; /* other programs may take more than this before it is needed again */
#define DRAFTED UINT64_MAX

INLINE Circle *circle_of(const Store *store, ptrdiff_t lane, const Track *track) {
    return &lane_of(store, lane)->overflows[track - store->tracks].circle;
}

INLINE Segment *notes_of(const Store *store, ptrdiff_t lane, const Track *track) {
    return (Segment *)((char *)store->block.buf + track->notes) + lane * segments_of(store, 0, track);
}

INLINE Handle handle_in(const char *record, const Track *track) {
    Handle handle;
    memcpy(&handle, record + track->frame, sizeof handle);
    return handle;
}

static bool open_segment(Store *store, ptrdiff_t lane, const Track *track, Handle *last, uint64_t step) {
    Segment *notes = notes_of(store, lane, track);
    Circle *circle = circle_of(store, lane, track);
    bool grows = last->end && notes[last->segment].next == circle->oldest;
    uint32_t segment = grows ? circle->last + 1 : last->end ? notes[last->segment].next : 0;
    if (segment >= segments_of(store, lane, track) || !make_room(store, (char *)&notes[segment], sizeof *notes) ||
        !make_room(store, segment_at(store, lane, track, segment), track->segment_bytes))
        return false;
    if (grows) { /* after a kill between these, the segment is merely unused */
        notes[circle->last = segment].next = circle->oldest;
        atomic_signal_fence(memory_order_seq_cst);
        notes[last->segment].next = segment;
    }
    notes[last->segment].left_at = step;
    *last = (Handle){.segment = segment};
    return true;
}

INLINE ptrdiff_t room_after(const Track *track, Handle last) { return last.end ? track->segment_bytes - SLACK_BYTES - last.end : 0; }

/* A patch must fit. */
static bool append(Store *store, ptrdiff_t lane, const Track *track, Handle *last, const char *in, ptrdiff_t bytes, bool is_patch, uint64_t step) {
    if (bytes > room_after(track, *last) && !open_segment(store, lane, track, last, step)) return false;
    memcpy(segment_at(store, lane, track, last->segment) + last->end, in, (size_t)bytes);
    *last = (Handle){last->segment, is_patch ? last->start : last->end, last->end + (uint32_t)bytes};
    return true;
}

bool append_encoded(Store *store, ptrdiff_t lane, const Track *track, Handle *last, const char *in, ptrdiff_t bytes, bool is_patch,
                    uint64_t step) {
    track->writers[lane].count = 0;
    return bytes <= largest_key(track->codec) && (is_patch ? last->end && bytes <= room_after(track, *last) : bytes > 0) &&
           append(store, lane, track, last, in, bytes, is_patch, step);
}

char *recent_frame(const Store *store, ptrdiff_t lane, const Track *track, ptrdiff_t age) {
    ptrdiff_t frames = track->depth + 1, place = (track->writers[lane].newest + frames - age) % frames;
    return track->recent + (lane * frames + place) * (MARGIN_BYTES + room_for(track->codec)) + MARGIN_BYTES;
}

void begin_frames(Store *store, const Pending *pending, const Track *track) {
    ptrdiff_t lane = pending->lane;
    FrameWriter *writer = &track->writers[lane];
    bool is_current = writer->count && writer->count == count_of(store, lane);
    writer->count = DRAFTED;
    if (is_current) return;
    Decoder decoder = {.frame = track->scratch};
    Walk walk = walk_from(store, track, lane, pending->slot, IN_RING);
    writer->last = handle_in(pending->record, track);
    for (ptrdiff_t age = 0; age < track->depth; age++) {
        if (age) walk_back(store, track, &walk);
        Bytes chain = chain_at(store, lane, track, walk.frame);
        memcpy(recent_frame(store, lane, track, age), decode(track->codec, &decoder, chain.start, chain.count), (size_t)track->frame_bytes);
        if (!age) writer->chain = decoder.chain.bytes ? decoder.chain : (Chain){chain.count, chain.count, 0};
    }
}

bool compress_frame(Store *store, ptrdiff_t lane, const Track *track, char *handle, const char *given) {
    FrameWriter *writer = &track->writers[lane];
    const char *previous = recent_frame(store, lane, track, 0);
    writer->newest = (writer->newest + 1) % (track->depth + 1);
    const char *frame = memcpy(recent_frame(store, lane, track, 0), given, (size_t)track->frame_bytes);
    ptrdiff_t patch = encode_patch(track->codec, track->scratch, frame, previous, writer->chain, room_after(track, writer->last));
    ptrdiff_t key = patch ? 0 : encode_key(track->codec, track->scratch, frame);
    if (!append(store, lane, track, &writer->last, track->scratch, patch + key, patch, count_of(store, lane))) return false;
    if (patch) writer->chain.bytes += patch, writer->chain.patches++;
    else writer->chain = (Chain){key, key, 0};
    memcpy(handle, &writer->last, sizeof(Handle));
    return true;
}

void expect_bytes(const Store *store, ptrdiff_t lane, const Track *track, Handle last, ptrdiff_t bytes) {
#ifdef __linux__
    enum { POPULATE_WRITE = 23, WORTH_A_CALL = 1 << 14 }; /* Linux 5.14 has it, and older headers lack its name */
    uintptr_t start = (uintptr_t)segment_at(store, lane, track, last.segment) + last.end, low = start & -(uintptr_t)sysconf(_SC_PAGESIZE);
    if ((bytes = MIN_OF(bytes, room_after(track, last))) >= WORTH_A_CALL) madvise((void *)low, start + (uintptr_t)bytes - low, POPULATE_WRITE);
#endif
}

static void give_back(char *start, ptrdiff_t bytes) {
#ifdef __linux__
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE), low = ((uintptr_t)start + page - 1) & -page, high = (uintptr_t)(start + bytes) & -page;
    if (low < high && madvise((void *)low, high - low, MADV_REMOVE)) madvise((void *)low, high - low, MADV_DONTNEED); /* shared, or else private */
#endif
}

void end_frames(Store *store, const Pending *pending, const Track *track) {
    ptrdiff_t lane = pending->lane;
    Circle *circle = circle_of(store, lane, track);
    const Segment *notes = notes_of(store, lane, track);
    uint64_t count = count_of(store, lane), lifetime = (uint64_t)(capacity_of(store, lane) + track->depth);
    if (track->writers[lane].count == DRAFTED) track->writers[lane].count = count;
    while (circle->oldest != handle_in(pending->following, track).segment && notes[circle->oldest].left_at + lifetime < count) {
        atomic_thread_fence(memory_order_seq_cst); /* a reader that finds zeros also finds the new count */
        give_back(segment_at(store, lane, track, circle->oldest), track->segment_bytes);
        if (store->allowance < MOST_REFUNDED) store->allowance += track->segment_bytes;
        circle->oldest = notes[circle->oldest].next;
    }
}

ptrdiff_t compressed_bytes(const Store *store, ptrdiff_t lane, const Track *track) {
    const Circle *circle = circle_of(store, lane, track);
    uint64_t count = count_of(store, lane);
    Handle last = count ? handle_in(record_at(store, lane, slot_of(store, lane, count)), track) : (Handle){0};
    ptrdiff_t full = 0, most = circle->last;
    for (uint32_t at = circle->oldest; last.end && at != last.segment && full < most; at = notes_of(store, lane, track)[at].next) full++;
    ptrdiff_t own = lane < store->envs || last.end ? (track->depth + 1) * (MARGIN_BYTES + room_for(track->codec)) : 0;
    return own + full * track->segment_bytes + MIN_OF((ptrdiff_t)last.end, track->segment_bytes);
}
