/* One site's record: whether the gates let it through, how it is written, and how it moves them. */
#pragma once

#include "threads.h"

MAP(sites, MAP_ARRAY, u32, struct slot, MAX_SITES, 0);

/* One open call. */
struct frame {
	u64 task, stack_pointer, function;
};

MAP(user_triggers, MAP_HASH, struct frame, bool, 4096, 0);

enum source { SOURCE_KERNEL, SOURCE_SYSCALL, SOURCE_UPROBE };

/* One firing of a probe. */
struct hit {
	u64 stack_pointer;
	/* For a uprobe: its address in the process. */
	u64 address;
	/* The index of the site to run. */
	u32 site;
	u8 source, context;
	/* The thread is inside a trigger, or none is needed. */
	bool open;
	/* A syscall's entry is being read again. */
	bool amending;
};

INLINE struct slot *site_at(u32 index)
{
	return map_lookup(&sites, &index);
}

INLINE struct gate *gate_of(struct thread *thread, const struct hit *hit)
{
	return &thread->gates[hit->context % CONTEXTS];
}

/* Decides whether a hit in the kernel concerns the trace at all, and sets `hit->open`. */
INLINE bool admit(struct thread *thread, struct hit *hit)
{
	bool in_task = hit->context == CONTEXT_TASK;
	if (in_task ? thread->busy : config.adopt != ADOPT_ALL_OTHERS)
		return false;
	if (config.patched && !read_block(thread))
		return false;
	struct gate *gate = gate_of(thread, hit);
	if (config.triggered && hit->stack_pointer > gate->stack_pointer)
		gate->stack_pointer = 0;
	hit->open = !config.triggered || gate->stack_pointer ||
		    (in_task && (thread->block_open || thread->user_triggers));
	return true;
}

INLINE bool is_wanted(const struct hit *hit, const struct slot *site)
{
	return site->flags & SITE_ENABLED && (hit->open || site->flags & SITE_TRIGGER);
}

INLINE u64 stack_pointer_of(const struct hit *hit, const struct slot *site)
{
	return hit->stack_pointer + site->stack_offset;
}

INLINE u64 bias_of(const struct hit *hit, const struct slot *site)
{
	return hit->address - site->address;
}

INLINE struct frame frame_of(const struct hit *hit, const struct slot *site, u64 function)
{
	return (struct frame){ (u64)current_task(), stack_pointer_of(hit, site), function };
}

/*
 * Any return at a trigger's stack pointer ends it, as it may have made a tail call. A trigger that
 * is unwound stays open until then, and the tree builder leaves out the excess.
 */
INLINE void move_user_gate(struct thread *thread, struct hit *hit, const struct slot *site)
{
	struct frame frame = frame_of(hit, site, 0);
	bool present = true;
	if (site->kind == KIND_RETURN) {
		thread->user_triggers -= !map_delete(&user_triggers, &frame);
	} else if (!map_lookup(&user_triggers, &frame)) {
		map_update(&user_triggers, &frame, &present, UPDATE_ANY);
		thread->user_triggers++;
		hit->open = true;
	}
}

INLINE void move_gate(struct thread *thread, struct hit *hit, const struct slot *site)
{
	bool opens = site->kind == KIND_ENTRY && site->flags & SITE_TRIGGER;
	bool may_close = site->kind == KIND_RETURN;
	struct gate *gate = gate_of(thread, hit);
	if (hit->source == SOURCE_UPROBE) {
		if (opens || may_close)
			move_user_gate(thread, hit, site);
	} else if (opens && !gate->stack_pointer) {
		*gate = (struct gate){ hit->stack_pointer, site->function };
	} else if (may_close && gate->stack_pointer == hit->stack_pointer &&
		   gate->function == site->function) {
		gate->stack_pointer = 0;
	}
}

/*
 * A call whose entry is dropped loses its return too. A return in the kernel that is dropped is
 * counted by the reader, which sees that the call is still open.
 */
INLINE void drop(struct thread *thread, const struct hit *hit, const struct slot *site)
{
	if (hit->amending)
		return;
	if (site->kind == KIND_ENTRY)
		lose(thread, 2);
	else if (site->kind == KIND_OTHER || hit->source == SOURCE_UPROBE)
		lose(thread, 1);
}

/* Reserves a message for a record of `length` words, and fills in the record's header. */
INLINE u64 *begin_record(struct task_struct *task, struct thread *thread, const struct hit *hit,
			 const struct slot *site, u64 length)
{
	u64 *message = NULL;
	if (!has_news(thread, task) || send_news(thread))
		message = reserve(length, site->kind == KIND_RETURN ? ROOM_FOR_ENDS : ROOM_FOR_NEW);
	if (!message) {
		drop(thread, hit, site);
		return NULL;
	}
	u64 context = hit->context | thread->idle_lane;
	u64 *record = message + MESSAGE_WORDS;
	record[0] = site->id | length * RECORD_LENGTH_UNIT | context * RECORD_CONTEXT_UNIT;
	record[1] = monotonic_ns();
	record[2] = stack_pointer_of(hit, site);
	return message;
}

INLINE u64 *payload_of(u64 *message)
{
	return message + MESSAGE_WORDS + RECORD_HEADER_WORDS;
}

INLINE void end_record(struct thread *thread, struct hit *hit, const struct slot *site,
		       u64 *message, u64 kind, u64 length)
{
	u64 detail = hit->source == SOURCE_UPROBE ? bias_of(hit, site) : thread->position;
	commit(message, kind, length, thread->tid, detail);
	if (config.triggered)
		move_gate(thread, hit, site);
}

/* Writes the record of a plain site. Returns whether there was room. */
INLINE bool record_plain(struct task_struct *task, struct thread *thread, struct hit *hit,
			 const struct slot *site, const struct pt_regs *from)
{
	u64 count = site->plain_count, reads = site->plain_reads;
	u64 *message = begin_record(task, thread, hit, site, RECORD_HEADER_WORDS + count);
	if (!message)
		return false;
	u64 values[8] = { from->di, from->si, from->dx, from->cx, from->r8, from->r9, from->ax };
#pragma unroll
	for (u64 read = 0; read < MAX_PLAIN_READS; read++, reads >>= 8) {
		if (read == count)
			break;
		payload_of(message)[read] = values[reads % 8];
	}
	end_record(thread, hit, site, message, MESSAGE_RECORD, RECORD_HEADER_WORDS + count);
	return true;
}
