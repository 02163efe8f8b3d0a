/* Runs the plans of all the sites at one address, on a machine borrowed for the hit. */
#pragma once

#include "machine.h"
#include "records.h"

struct run {
	u64 in_use;
	struct hit hit;
	/* A syscall's entry that met an absent page, or 0. */
	u32 retry;
	struct machine machine;
};

/* The loader sets how many there are. */
MAP(runs, BPF_MAP_TYPE_ARRAY, u32, struct run, 1, 0);

struct arguments {
	u64 registers[MAX_KEPT];
};

/* A call that is unwound leaves its entry behind, to be evicted in time. */
MAP(kept_arguments, BPF_MAP_TYPE_LRU_HASH, struct frame, struct arguments, 4096, 0);

INLINE struct run *run_at(u32 index)
{
	return bpf_map_lookup_elem(&runs, &index);
}

INLINE bool try_claim(u32 index)
{
	struct run *run = run_at(index);
	return run && !__sync_lock_test_and_set(&run->in_use, true);
}

static long claim_nth(u32 index, void *unused)
{
	return try_claim(index) ? 1 : 0;
}

/*
 * Gives the index of a run that is now the caller's, or one out of range. A program can sleep or be
 * interrupted while it has one, so a CPU's own, which are the last, are only its first choice.
 */
GLOBAL int claim_run(u32 context)
{
	u32 own = config.runs - 1 - (bpf_get_smp_processor_id() * CONTEXTS + context);
	if (try_claim(own))
		return own;
	/* The result counts the iterations made. The extra one can only fail. */
	return bpf_loop(config.runs + 1, claim_nth, NULL, 0) - 1;
}

/* Returns NULL, having counted the loss, if no run is free. The caller fills in the registers. */
INLINE struct run *begin_run(struct task_struct *task, struct thread *thread, struct hit *hit,
			     const struct slot *site)
{
	struct run *run = run_at(claim_run(hit->context));
	if (!run) {
		drop(thread, hit, site);
		return NULL;
	}
	run->hit = *hit;
	run->retry = 0;
	struct machine *machine = &run->machine;
	machine->registers[REG_COMM] = ((const u64 *)task->comm)[0];
	machine->registers[REG_COMM + 1] = ((const u64 *)task->comm)[1];
	machine->registers[REG_THREAD_POINTER] = thread_pointer_of(task);
	machine->may_sleep = hit->source == SOURCE_UPROBE;
	return run;
}

/* Returns whether the call's return is wanted. */
INLINE bool end_run(struct run *run)
{
	bool wants_return = run->hit.wants_return;
	store_release(&run->in_use, false);
	return wants_return;
}

INLINE void pass_arguments(struct run *run, const struct slot *site)
{
	struct machine *machine = &run->machine;
	struct frame frame = frame_of(&run->hit, site, site->function);
	if (site->kind == KIND_ENTRY) {
		/* On the stack, since Linux 6.1 takes no map value from a global function's argument. */
		struct arguments arguments = {};
		copy_arguments(arguments.registers, machine->registers);
		if (!bpf_map_update_elem(&kept_arguments, &frame, &arguments, BPF_ANY))
			return;
	} else {
		struct arguments *kept = bpf_map_lookup_elem(&kept_arguments, &frame);
		if (kept)
			*(struct arguments *)machine->entry = *kept;
		machine->has_entry = kept;
	}
	bpf_map_delete_elem(&kept_arguments, &frame);
}

/* Sets the machine to the plan of the hit's site, or to one that is abandoned at once. */
GLOBAL int start_site(struct run *run)
{
	struct slot *site = run ? site_at(run->hit.site) : NULL;
	if (!site)
		return 0;
	struct machine *machine = &run->machine;
	machine->step = is_wanted(&run->hit, site) ? site->plan : MAX_STEPS;
	machine->registers[REG_BIAS] = bias_of(&run->hit, site);
	machine->registers[REG_STACK_POINTER] = machine->stack_pointer + site->stack_offset;
	machine->length = RECORD_HEADER_WORDS;
	machine->absent_address = 0;
	machine->has_entry = machine->faulted = machine->met_absent_page = false;
	if (site->flags & SITE_ARGUMENTS && machine->step != MAX_STEPS)
		pass_arguments(run, site);
	return 0;
}

/* Sends the record of a plan that ended with `outcome`. Returns whether another site follows. */
GLOBAL int end_site(struct thread *thread, struct run *run, int outcome)
{
	struct slot *site = thread && run ? site_at(run->hit.site) : NULL;
	if (!site)
		return false;
	struct hit *hit = &run->hit;
	struct machine *machine = &run->machine;
	u64 kind = hit->amending ? MESSAGE_AMENDMENT : MESSAGE_RECORD;
	bool is_counted = is_tallied(thread) && outcome == OUTCOME_FINISHED;
	if (machine->met_absent_page && hit->source == SOURCE_SYSCALL && site->kind == KIND_ENTRY &&
	    !hit->amending && !is_counted) {
		run->retry = hit->site;
		kind = MESSAGE_PROVISIONAL;
	}

	u64 length = machine->length, *message = NULL;
	if (is_counted)
		tally(thread, hit, site);
	else if (outcome == OUTCOME_FINISHED)
		message = begin_record(current_task(), thread, hit, site, length);
	if (message) {
		u64 words = length - RECORD_HEADER_WORDS;
		barrier_var(words);
		if (words <= RECORD_MAX_WORDS - RECORD_HEADER_WORDS)
			bpf_probe_read_kernel(payload_of(message), words * 8,
					      &machine->record[RECORD_HEADER_WORDS]);
		end_record(thread, hit, site, message, kind, length);
	}
	if (!site->next || hit->amending)
		return false;
	hit->site = site->next;
	start_site(run);
	return true;
}

/* What the loop over all steps of all sites works on. */
struct loop_state {
	void *context;
	struct thread *thread;
	struct run *run;
};

/* One iteration of that loop. Returns 1 to end it. */
INLINE long iterate(struct loop_state *state, bool may_sleep)
{
	int outcome = run_step(&state->run->machine);
	if (outcome == OUTCOME_FINISHED || outcome == OUTCOME_ABANDONED)
		return end_site(state->thread, state->run, outcome) ? 0 : 1;
	if (may_sleep && outcome == OUTCOME_NEEDS_PAGES)
		bring_pages_in(&state->run->machine);
	if (!may_sleep && outcome == OUTCOME_NEEDS_STACK)
		record_kernel_stack(&state->run->machine, state->context);
	return 0;
}

static long iterate_atomically(u32 count, struct loop_state *state)
{
	return iterate(state, false);
}

static long iterate_sleeping(u32 count, struct loop_state *state)
{
	return iterate(state, true);
}

INLINE void run_sites(void *context, struct thread *thread, struct run *run, bool may_sleep)
{
	struct loop_state state = { context, thread, run };
	start_site(run);
	/* A step runs twice at most, but for the few that walk a path. */
	bpf_loop(2 * MAX_STEPS + MAX_SITES, may_sleep ? iterate_sleeping : iterate_atomically, &state, 0);
}
