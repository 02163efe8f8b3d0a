/*
 * Adds calls up in the kernel, for `top`, so that no rate of calls can fill the ring.
 *
 * The sums only grow. callscope reads them now and then, and passes on the differences. They are in
 * an array that it maps, since a system call on a map turns off the probes of its CPU, and does so
 * for every task that runs there if the caller is preempted.
 */
#pragma once

#include "threads.h"

#define MAX_OPEN_CALLS 64

struct open_call {
	u64 stack_pointer, start, in_callees;
	/* The thread's name at the entry. */
	u64 name[2];
	u32 function;
};

struct open_calls {
	u32 depth;
	struct open_call calls[MAX_OPEN_CALLS];
};

struct lane {
	u64 task, context;
};

/* One call or hit, or the sums of a group's. */
struct sample {
	struct group group;
	struct figures figures;
};

/* The loader shrinks these three for a trace that adds nothing up. */
MAP(tallies, BPF_MAP_TYPE_ARRAY, u32, struct sample, MAX_GROUPS, BPF_F_MMAPABLE);
MAP(tally_rows, BPF_MAP_TYPE_HASH, struct group, u32, MAX_GROUPS, 0);
MAP(open_calls, BPF_MAP_TYPE_HASH, struct lane, struct open_calls, MAX_GROUPS, BPF_F_NO_PREALLOC);

/* Too large for the stack, and never written. */
static struct open_calls no_open_calls;

/* The bucket of `Histogram` in the report crate. */
GLOBAL u32 bucket_of_duration(u64 duration)
{
	u32 power = 0;
	for (u32 step = 32; step; step /= 2)
		if (duration >> (power + step))
			power += step;
	u32 shift = power > BUCKET_PRECISION ? power - BUCKET_PRECISION : 0;
	return (shift << BUCKET_PRECISION) + (duration >> shift);
}

/* The sums of a group, or NULL if the table is full. Of two CPUs that race to give a group its row,
 * one leaves a row empty. */
INLINE struct figures *sums_of(const struct group *group)
{
	u32 *index = bpf_map_lookup_elem(&tally_rows, group);
	u64 *totals = ring_words();
	if (!index && totals && totals[RING_ROWS] < MAX_GROUPS) {
		u32 claimed = __sync_fetch_and_add(&totals[RING_ROWS], 1);
		struct sample *row = bpf_map_lookup_elem(&tallies, &claimed);
		if (!row)
			return NULL;
		row->group = *group;
		bpf_map_update_elem(&tally_rows, group, &claimed, BPF_NOEXIST);
		index = bpf_map_lookup_elem(&tally_rows, group);
	}
	struct sample *row = index ? bpf_map_lookup_elem(&tallies, index) : NULL;
	return row ? &row->figures : NULL;
}

/*
 * The caller has filled in all but the ids. Returns false if there was no room. A frame of its own
 * would pass the limit on a program's stack.
 */
INLINE bool add_sample(struct sample *sample)
{
	struct group *group = &sample->group;
	if (!(config.tally & TALLY_BY_COMM))
		group->name_start = group->name_end = 0;
	group->pid = config.tally & TALLY_BY_PID ? visible_id(true) : 0;
	group->tid = config.tally & TALLY_BY_TID ? visible_id(false) : 0;

	const struct figures *more = &sample->figures;
	struct figures *sums = sums_of(group);
	if (!sums) {
		const u64 words = sizeof(*sample) / 8;
		u64 *message = reserve(words, ROOM_FOR_NEW);
		if (!message)
			return false;
		*(struct sample *)&message[MESSAGE_WORDS] = *sample;
		commit(message, MESSAGE_TALLY, words, 0, 0);
		return true;
	}
	if (group->bucket < BUCKET_HITS) {
		__sync_fetch_and_add(&sums->total, more->total);
		__sync_fetch_and_add(&sums->outermost, more->outermost);
		__sync_fetch_and_add(&sums->own, more->own);
		/* If two CPUs race here, what stays is a real duration from the same narrow bucket. */
		if (!sums->min || more->min < sums->min)
			sums->min = more->min;
		if (more->max > sums->max)
			sums->max = more->max;
	}
	__sync_fetch_and_add(&sums->count, 1);
	return true;
}

INLINE struct open_call *call_at(struct open_calls *open, u32 index)
{
	return &open->calls[index % MAX_OPEN_CALLS];
}

/* Forgets the calls below this stack pointer, whose returns were missed. Returns their number. */
GLOBAL int close_calls_below(struct open_calls *open, u64 stack_pointer)
{
	int missed = 0;
	for (; open && open->depth && missed < MAX_OPEN_CALLS; missed++) {
		if (call_at(open, open->depth - 1)->stack_pointer >= stack_pointer)
			break;
		open->depth--;
	}
	return missed;
}

GLOBAL int is_open(struct open_calls *open, u32 function)
{
	for (u32 index = 0; open && index < MAX_OPEN_CALLS && index < open->depth; index++)
		if (open->calls[index].function == function)
			return true;
	return false;
}

/* The innermost call, if it is this one. */
INLINE struct open_call *innermost_if(struct open_calls *open, u64 stack_pointer, u32 function)
{
	struct open_call *call = call_at(open, open->depth - 1);
	bool is_same = call->stack_pointer == stack_pointer && call->function == function;
	return open->depth && is_same ? call : NULL;
}

/* These two return how many events were lost. */

GLOBAL int time_entry(u32 context, u64 stack_pointer, u32 function)
{
	struct task_struct *task = current_task();
	struct lane lane = { (u64)task, context };
	struct open_calls *open = bpf_map_lookup_elem(&open_calls, &lane);
	if (!open) {
		bpf_map_update_elem(&open_calls, &lane, &no_open_calls, BPF_NOEXIST);
		open = bpf_map_lookup_elem(&open_calls, &lane);
	}
	if (!open)
		return 1;
	int lost = close_calls_below(open, stack_pointer);
	/* The same function at the same depth is a new call, not a tail call of itself. */
	if (innermost_if(open, stack_pointer, function)) {
		open->depth--;
		lost++;
	}
	if (open->depth >= MAX_OPEN_CALLS)
		return lost + 1;
	const u64 *name = (const u64 *)task->comm;
	*call_at(open, open->depth++) = (struct open_call){
		.stack_pointer = stack_pointer,
		.start = bpf_ktime_get_ns(),
		.name = { name[0], name[1] },
		.function = function,
	};
	return lost;
}

GLOBAL int time_return(u32 context, u64 stack_pointer, u32 function)
{
	u64 now = bpf_ktime_get_ns();
	struct lane lane = { (u64)current_task(), context };
	struct open_calls *open = bpf_map_lookup_elem(&open_calls, &lane);
	if (!open)
		return 0;
	int lost = close_calls_below(open, stack_pointer);
	struct open_call *call = innermost_if(open, stack_pointer, function);
	if (!call)
		return lost;
	u64 duration = now - call->start;
	if (--open->depth)
		call_at(open, open->depth - 1)->in_callees += duration;
	struct sample sample = {
		{ call->name[0], call->name[1], .function = function, bucket_of_duration(duration) },
		{ 1, duration, duration, duration - call->in_callees, duration, duration },
	};
	if (is_open(open, function))
		sample.figures.outermost = 0;
	return lost + !add_sample(&sample);
}

/* Counts an entry or a hit, and returns how many events were lost. */
GLOBAL int count_start(u32 function, u32 bucket)
{
	const u64 *name = (const u64 *)current_task()->comm;
	struct sample sample = { { name[0], name[1], .function = function, bucket }, { .count = 1 } };
	return !add_sample(&sample);
}

INLINE void forget_open_calls(u64 task)
{
	for (u64 context = 0; context < CONTEXTS; context++) {
		struct lane lane = { task, context };
		bpf_map_delete_elem(&open_calls, &lane);
	}
}
