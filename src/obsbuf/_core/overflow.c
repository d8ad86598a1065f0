/* A lane's overflow entries: frames that could not be shared. Only the lane's writer comes here. */
#include "store.h"

#ifdef __linux__
#include <errno.h>
#include <fcntl.h>
#endif

/* In a file, a page with no disk behind it would be a SIGBUS. */
bool make_room(Store *store, const char *start, ptrdiff_t bytes) {
#ifdef __linux__
    if (store->fd >= 0) {
        int error;
        while ((error = posix_fallocate(store->fd, start - (char *)store->block.buf, bytes)) == EINTR) {}
        return !error;
    }
#endif
    return (store->drafted += bytes) <= store->allowance;
}

Link take_entry(Store *store, ptrdiff_t lane, ptrdiff_t leaf) {
    const Track *track = &store->tracks[leaf];
    Entries *draft = &lane_of(store, lane)->overflows[leaf].draft;
    Link link = draft->free ? draft->free : FIRST_ENTRY + draft->used;
    const char *entry = entry_at(store, lane, track, link);
    if (draft->free) draft->free = read_link(entry + track->stored_bytes + FREE_LINK);
    else if (link == UINT32_MAX || !make_room(store, entry, track->entry_bytes)) return IN_RING;
    else draft->used++;
    return link;
}

static char *links_of(const Store *store, ptrdiff_t lane, ptrdiff_t leaf, Link link) {
    return entry_at(store, lane, &store->tracks[leaf], link) + store->tracks[leaf].stored_bytes;
}

static void free_entry(Store *store, ptrdiff_t lane, ptrdiff_t leaf, Link link) {
    Entries *entries = &lane_of(store, lane)->overflows[leaf].now;
    write_link(links_of(store, lane, leaf, link) + FREE_LINK, entries->free);
    entries->free = link;
}

/* No free entry has this link. */
static void mark_entry(Store *store, ptrdiff_t lane, ptrdiff_t leaf, Link link) {
    write_link(links_of(store, lane, leaf, link) + FREE_LINK, REPEATS);
}

INLINE void visit_entries(Store *store, ptrdiff_t lane, ptrdiff_t leaf, const char *record,
                          void (*visit)(Store *, ptrdiff_t, ptrdiff_t, Link)) {
    const Track *track = &store->tracks[leaf];
    for (int at = OBS_LINK; at <= (track->depth > 1 ? NEXT_OBS_LINK : OBS_LINK); at += sizeof(Link))
        for (Link link = read_link(record + track->links + at); link >= FIRST_ENTRY;
             link = read_link(links_of(store, lane, leaf, link) + OLDER_LINK))
            visit(store, lane, leaf, link);
}

void free_entries(Store *store, ptrdiff_t lane, const char *record) {
    for (ptrdiff_t leaf = 0; leaf < store->obs_leaves; leaf++) visit_entries(store, lane, leaf, record, free_entry);
}

/* A writer that was killed may have left the free lists half changed. The records tell the truth. */
void find_free_entries(Store *store, ptrdiff_t lane) {
    uint64_t count = count_of(store, lane), kept = MIN_OF(count, (uint64_t)slots_of(store, lane) - 2);
    for (ptrdiff_t leaf = 0; leaf < store->obs_leaves; leaf++) {
        Entries *entries = &lane_of(store, lane)->overflows[leaf].now;
        Link end = FIRST_ENTRY + entries->used;
        for (Link link = FIRST_ENTRY; link < end; link++) write_link(links_of(store, lane, leaf, link) + FREE_LINK, IN_RING);
        for (uint64_t step = count - kept; step < count; step++)
            visit_entries(store, lane, leaf, record_at(store, lane, slot_of(store, lane, step)), mark_entry);
        entries->free = IN_RING;
        for (Link link = FIRST_ENTRY; link < end; link++)
            if (read_link(links_of(store, lane, leaf, link) + FREE_LINK) != REPEATS) free_entry(store, lane, leaf, link);
    }
}
