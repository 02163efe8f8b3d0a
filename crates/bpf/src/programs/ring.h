/*
 * The ring that carries messages to user space, in one order for all CPUs.
 *
 * It takes no lock and calls no helper, unlike the kernel's ring buffer map. So it is safe under a
 * probe on any lock and in any context, and writing to it fires no probe. A message is committed
 * by storing its first word, which is never zero; the reader zeroes what it has read.
 *
 * Memory ordering:
 *  - A writer stores the first word last, with release ordering. The reader loads it with acquire
 *    ordering, and so sees the whole message.
 *  - The reader zeroes a message and then lowers RING_USED with release ordering. A writer raises
 *    RING_USED with a fully ordered operation before it writes, so the zeroes come first.
 *  - Nothing is published through the other counters.
 */
#pragma once

#include "kernel.h"

/* The last eighth is kept for returns and for the lives of threads, so that what has begun also ends. */
#define ROOM_FOR_NEW (RING_WORDS / 8 * 7)
#define ROOM_FOR_ENDS RING_WORDS

struct ring {
	u64 words[RING_DATA + RING_WORDS + MESSAGE_WORDS + RECORD_MAX_WORDS];
};
MAP(ring, BPF_MAP_TYPE_ARRAY, u32, struct ring, 1, BPF_F_MMAPABLE);

INLINE u64 *ring_words(void)
{
	u32 only = 0;
	return bpf_map_lookup_elem(&ring, &only);
}

/* Makes room for a message, or gives NULL if more than `room` words would then be in use. */
INLINE u64 *reserve(u64 body_words, u64 room)
{
	u64 length = MESSAGE_WORDS + body_words;
	u64 *words = ring_words();
	if (!words)
		return NULL;
	if (__sync_fetch_and_add(&words[RING_USED], length) + length > room) {
		__sync_fetch_and_add(&words[RING_USED], -length);
		return NULL;
	}
	return &words[RING_DATA + __sync_fetch_and_add(&words[RING_HEAD], length) % RING_WORDS];
}

INLINE void commit(u64 *message, u64 kind, u64 body_words, u64 tid, u64 detail)
{
	message[1] = detail;
	store_release(&message[0], kind | (MESSAGE_WORDS + body_words) << 16 | tid << 32);
}

/* Sends a message with a body of one word. Returns whether there was room. */
GLOBAL int notify(u64 kind, u32 tid, u64 detail, u64 body)
{
	u64 *message = reserve(1, ROOM_FOR_ENDS);
	if (!message)
		return false;
	message[MESSAGE_WORDS] = body;
	commit(message, kind, 1, tid, detail);
	return true;
}

/* Adds to one of the totals that come before the messages, such as RING_LOST. */
INLINE void add_to_total(u32 total, u64 count)
{
	u64 *words = ring_words();
	if (words)
		__sync_fetch_and_add(&words[total], count);
}
