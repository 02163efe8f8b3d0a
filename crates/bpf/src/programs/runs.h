/* Runs the plans of all the sites at one address, on a machine borrowed for the hit. */
#pragma once

#include "machine.h"
#include "records.h"

struct run {
	u64 in_use;
	struct hit hit;
	/* How many sites have written their records. */
	u32 records;
	/* A syscall's entry that met an absent page, or 0. */
	u32 retry;
	struct machine machine;
};

/* The loader sets how many there are. */
MAP(runs, MAP_ARRAY, u32, struct run, 1, 0);

struct arguments {
	u64 registers[ARGUMENTS];
};

/* A call that is unwound leaves its entry behind, to be evicted in time. */
MAP(kept_arguments, MAP_LRU_HASH, struct frame, struct arguments, 4096, 0);

INLINE struct run *run_at(u32 index)
{
	return map_lookup(&runs, &index);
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
	u32 own = config.runs - 1 - (current_cpu() * CONTEXTS + context);
	if (try_claim(own))
		return own;
	/* The result counts the turns made. The extra turn can only fail. */
	return loop(config.runs + 1, claim_nth, NULL, 0) - 1;
}

/* Returns NULL, having counted the loss, if no run is free. The caller fills in the registers. */
INLINE struct run *begin_run(struct task_struct *task, struct thread *thread, const struct hit *hit,
			     const struct slot *site)
{
	struct run *run = run_at(claim_run(hit->context));
	if (!run) {
		drop(thread, hit, site);
		return NULL;
	}
	run->hit = *hit;
	run->records = run->retry = 0;
	struct machine *machine = &run->machine;
	machine->registers[REG_COMM] = ((const u64 *)task->comm)[0];
	machine->registers[REG_COMM + 1] = ((const u64 *)task->comm)[1];
	machine->registers[REG_FS_BASE] = task->thread.fsbase;
	machine->user_only = hit->source != SOURCE_KERNEL;
	machine->may_sleep = hit->source == SOURCE_UPROBE;
	return run;
}

/* Returns how many records were written. */
INLINE u32 end_run(struct run *run)
{
	u32 records = run->records;
	BARRIER();
	run->in_use = false;
	return records;
}

INLINE void pass_arguments(struct run *run, const struct slot *site)
{
	struct machine *machine = &run->machine;
	struct frame frame = frame_of(&run->hit, site, site->function);
	if (site->kind == KIND_ENTRY) {
		/* On the stack, since Linux 6.1 takes no map value from a global function's argument. */
		const u64 *from = machine->registers;
		struct arguments arguments = { { from[REG_RDI], from[REG_RSI], from[REG_RDX],
						 from[REG_RCX], from[REG_R8], from[REG_R9] } };
		if (!map_update(&kept_arguments, &frame, &arguments, UPDATE_ANY))
			return;
	} else {
		struct arguments *kept = map_lookup(&kept_arguments, &frame);
		if (kept)
			*(struct arguments *)machine->entry = *kept;
		machine->has_entry = kept;
	}
	map_delete(&kept_arguments, &frame);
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
	machine->registers[REG_RSP] = machine->stack_pointer + site->stack_offset;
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
	if (machine->met_absent_page && hit->source == SOURCE_SYSCALL && site->kind == KIND_ENTRY &&
	    !hit->amending) {
		run->retry = hit->site;
		kind = MESSAGE_PROVISIONAL;
	}

	u64 length = machine->length, *message = NULL;
	if (outcome == OUTCOME_FINISHED)
		message = begin_record(current_task(), thread, hit, site, length);
	if (message) {
		u64 words = length - RECORD_HEADER_WORDS;
		OPAQUE(words);
		if (words <= RECORD_MAX_WORDS - RECORD_HEADER_WORDS)
			read_kernel(payload_of(message), words * 8,
				    (u64)&machine->record[RECORD_HEADER_WORDS]);
		end_record(thread, hit, site, message, kind, length);
		run->records++;
	}
	if (!site->next || hit->amending)
		return false;
	hit->site = site->next;
	start_site(run);
	return true;
}

struct turn {
	void *context;
	struct thread *thread;
	struct run *run;
};

/* One turn of the loop over all steps of all sites. Returns 1 to end it. */
INLINE long take_turn(struct turn *turn, bool may_sleep)
{
	int outcome = run_step(&turn->run->machine);
	if (outcome == OUTCOME_FINISHED || outcome == OUTCOME_ABANDONED)
		return end_site(turn->thread, turn->run, outcome) ? 0 : 1;
	if (may_sleep && outcome == OUTCOME_NEEDS_PAGES)
		bring_pages_in(&turn->run->machine);
	if (!may_sleep && outcome == OUTCOME_NEEDS_STACK)
		record_kernel_stack(&turn->run->machine, turn->context);
	return 0;
}

static long atomic_turn(u32 count, struct turn *turn)
{
	return take_turn(turn, false);
}

static long sleeping_turn(u32 count, struct turn *turn)
{
	return take_turn(turn, true);
}

INLINE void run_sites(void *context, struct thread *thread, struct run *run, bool may_sleep)
{
	struct turn turn = { context, thread, run };
	start_site(run);
	/* A plan has no loops, and a step runs twice at most. */
	loop(2 * MAX_STEPS + MAX_SITES, may_sleep ? sleeping_turn : atomic_turn, &turn, 0);
}

/* The first site of a hit, or NULL if it is clear already that none will record. */
INLINE struct slot *first_site(const struct hit *hit)
{
	struct slot *site = site_at(hit->site);
	return site && (site->next || is_wanted(hit, site)) ? site : NULL;
}
