/* What happens when a probe fires: the gates, then a record for each site at that address. */
#pragma once

#include "machine.h"
#include "threads.h"

MAP(sites, MAP_ARRAY, u32, struct slot, MAX_SITES, 0);

/* One open call. */
struct frame {
	u64 task, stack_pointer, function;
};

struct arguments {
	u64 registers[ARGUMENTS];
};

/* A call that is unwound leaves its entry behind, to be evicted in time. */
MAP(kept_arguments, MAP_LRU_HASH, struct frame, struct arguments, 4096, 0);
MAP(user_triggers, MAP_HASH, struct frame, bool, 4096, 0);

enum source { SOURCE_KERNEL, SOURCE_SYSCALL, SOURCE_UPROBE };

/* One firing of a probe. */
struct hit {
	u64 registers[REG_IP + 1];
	u64 stack_pointer;
	/* The index of the site to run, or being run. */
	u32 site;
	/* While that site's plan runs: one more than the index of its machine. */
	u32 machine;
	/* Set to a site that met an absent page. */
	u32 retry;
	u8 source, context;
	/* The thread is inside a trigger, or none is needed. */
	bool open;
	/* A syscall's entry is being read again. */
	bool amending;
	/* How many sites have written their records. */
	u32 records;
};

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
	if (hit->stack_pointer > gate->stack_pointer)
		gate->stack_pointer = 0;
	hit->open = !config.triggered || gate->stack_pointer ||
		    (in_task && (thread->block_open || thread->user_triggers));
	return true;
}

INLINE u64 stack_pointer_of(const struct hit *hit, const struct slot *site)
{
	return hit->stack_pointer + site->stack_offset;
}

INLINE u64 bias_of(const struct hit *hit, const struct slot *site)
{
	return hit->registers[REG_IP] - site->address;
}

INLINE struct frame frame_of(const struct hit *hit, const struct slot *site, u64 function)
{
	return (struct frame){ (u64)current_task(), stack_pointer_of(hit, site), function };
}

/*
 * Any return at a trigger's stack pointer ends it, as it may have made a tail call. A trigger that
 * is unwound stays open until then, and the tree builder leaves out the excess.
 */
GLOBAL int move_user_gate(struct thread *thread, struct hit *hit, struct slot *site)
{
	if (!thread || !hit || !site)
		return 0;
	struct frame frame = frame_of(hit, site, 0);
	bool present = true;
	if (site->kind == KIND_RETURN) {
		thread->user_triggers -= !map_delete(&user_triggers, &frame);
	} else if (!map_lookup(&user_triggers, &frame)) {
		map_update(&user_triggers, &frame, &present, UPDATE_ANY);
		thread->user_triggers++;
		hit->open = true;
	}
	return 0;
}

INLINE void move_gate(struct thread *thread, struct hit *hit, struct slot *site)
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
 * A call in the kernel whose entry is dropped loses its return too. A return in the kernel that is
 * dropped is counted by the reader, which sees that the call is still open.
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

/* Reserves a message for a record and fills in the record's header. */
INLINE u64 *begin_record(struct thread *thread, const struct hit *hit, const struct slot *site,
			 u64 length)
{
	u64 *message = NULL;
	if (!has_news(thread) || send_news(thread))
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

INLINE void end_record(struct thread *thread, struct hit *hit, struct slot *site, u64 *message,
		       u64 kind, u64 length)
{
	u64 detail = hit->source == SOURCE_UPROBE ? bias_of(hit, site) : thread->position;
	commit(message, kind, length, thread->tid, detail);
	hit->records++;
	if (config.triggered)
		move_gate(thread, hit, site);
}

INLINE void record_registers(struct thread *thread, struct hit *hit, struct slot *site)
{
	u64 count = site->plain_count, numbers = site->plain_reads;
	u64 *message = begin_record(thread, hit, site, RECORD_HEADER_WORDS + count);
	if (!message)
		return;
	u64 *payload = message + MESSAGE_WORDS + RECORD_HEADER_WORDS;
	for (u64 read = 0; read < MAX_PLAIN_READS && read < count; read++, numbers >>= 8)
		payload[read] = hit->registers[numbers % REG_FLAGS];
	end_record(thread, hit, site, message, MESSAGE_RECORD, RECORD_HEADER_WORDS + count);
}

INLINE struct machine *machine_of(const struct hit *hit)
{
	u32 index = hit->machine - 1;
	return map_lookup(&machines, &index);
}

/* Programs can sleep or be interrupted while they use a machine, so none belongs to a CPU. */
static long claim_machine(u32 attempt, struct hit **claimant)
{
	u32 index = (current_cpu() * CONTEXTS + attempt) % config.machines;
	struct machine *machine = map_lookup(&machines, &index);
	if (!machine || __sync_lock_test_and_set(&machine->in_use, true))
		return 0;
	(*claimant)->machine = index + 1;
	return 1;
}

/* Returns false if no machine is free. */
GLOBAL int start_plan(struct hit *hit, struct slot *site)
{
	if (!hit || !site)
		return false;
	struct hit *claimant = hit;
	loop(config.machines, claim_machine, &claimant, 0);
	struct machine *machine = machine_of(hit);
	if (!machine)
		return false;

	struct task_struct *task = current_task();
	__builtin_memcpy(machine->registers, hit->registers, sizeof(hit->registers));
	machine->registers[REG_COMM] = ((const u64 *)task->comm)[0];
	machine->registers[REG_COMM + 1] = ((const u64 *)task->comm)[1];
	machine->registers[REG_FS_BASE] = task->thread.fsbase;
	machine->registers[REG_BIAS] = bias_of(hit, site);
	machine->registers[REG_RSP] += site->stack_offset;
	machine->step = site->plan;
	machine->length = RECORD_HEADER_WORDS;
	machine->absent_address = 0;
	machine->has_entry = machine->faulted = machine->met_absent_page = false;
	machine->user_only = hit->source != SOURCE_KERNEL;
	machine->may_sleep = hit->source == SOURCE_UPROBE;

	if (site->flags & SITE_ARGUMENTS) {
		struct frame frame = frame_of(hit, site, site->function);
		if (site->kind == KIND_ENTRY) {
			u64 *from = hit->registers, *to = machine->entry;
			to[0] = from[REG_RDI], to[1] = from[REG_RSI], to[2] = from[REG_RDX];
			to[3] = from[REG_RCX], to[4] = from[REG_R8], to[5] = from[REG_R9];
			if (map_update(&kept_arguments, &frame, to, UPDATE_ANY))
				map_delete(&kept_arguments, &frame);
		} else {
			struct arguments *kept = map_lookup(&kept_arguments, &frame);
			if (kept) {
				*(struct arguments *)machine->entry = *kept;
				machine->has_entry = true;
				map_delete(&kept_arguments, &frame);
			}
		}
	}
	return true;
}

GLOBAL int send_plan_record(struct thread *thread, struct hit *hit, struct slot *site)
{
	if (!thread || !hit || !site)
		return 0;
	struct machine *machine = machine_of(hit);
	if (!machine)
		return 0;
	u64 length = machine->length;
	u64 *message = begin_record(thread, hit, site, length);
	if (!message)
		return 0;
	u64 payload_words = (length - RECORD_HEADER_WORDS) % RECORD_MAX_WORDS;
	OPAQUE(payload_words);
	if (payload_words <= RECORD_MAX_WORDS - RECORD_HEADER_WORDS)
		read_kernel(message + MESSAGE_WORDS + RECORD_HEADER_WORDS, payload_words * 8,
			    (u64)&machine->record[RECORD_HEADER_WORDS]);
	u64 kind = hit->amending	   ? MESSAGE_AMENDMENT :
		   hit->retry == hit->site ? MESSAGE_PROVISIONAL :
					     MESSAGE_RECORD;
	end_record(thread, hit, site, message, kind, length);
	return 0;
}

/* Starts the hit's next site, or runs a step of its plan. Returns an outcome. */
GLOBAL int advance(struct thread *thread, struct hit *hit)
{
	if (!thread || !hit)
		return OUTCOME_FINISHED;
	u32 index = hit->site;
	struct slot *site = map_lookup(&sites, &index);
	if (!site)
		return OUTCOME_FINISHED;

	struct machine *machine = machine_of(hit);
	if (machine) {
		int outcome = run_step(machine);
		if (outcome != OUTCOME_FINISHED && outcome != OUTCOME_ABANDONED)
			return outcome;
		if (machine->met_absent_page && hit->source == SOURCE_SYSCALL && site->kind == KIND_ENTRY)
			hit->retry = index;
		if (outcome == OUTCOME_FINISHED)
			send_plan_record(thread, hit, site);
		BARRIER();
		machine->in_use = false;
		hit->machine = 0;
	} else if (site->flags & SITE_ENABLED && (hit->open || site->flags & SITE_TRIGGER)) {
		if (!site->plan)
			record_registers(thread, hit, site);
		else if (start_plan(hit, site))
			return OUTCOME_MORE;
		else
			drop(thread, hit, site);
	}
	hit->site = site->next;
	return site->next && !hit->amending ? OUTCOME_MORE : OUTCOME_FINISHED;
}

struct firing {
	void *context;
	struct thread *thread;
	struct hit *hit;
};

static long advance_atomic(u32 turn, struct firing *firing)
{
	int outcome = advance(firing->thread, firing->hit);
	if (outcome == OUTCOME_NEEDS_STACK) {
		struct machine *machine = machine_of(firing->hit);
		if (machine)
			record_kernel_stack(machine, firing->context);
	}
	return outcome == OUTCOME_FINISHED ? 1 : 0;
}

static long advance_sleeping(u32 turn, struct firing *firing)
{
	int outcome = advance(firing->thread, firing->hit);
	if (outcome == OUTCOME_NEEDS_PAGES) {
		struct machine *machine = machine_of(firing->hit);
		if (machine)
			bring_pages_in(machine);
	}
	return outcome == OUTCOME_FINISHED ? 1 : 0;
}

/* Runs the sites that start at `hit->site`. Returns whether any wrote a record. */
INLINE bool fire(void *context, struct thread *thread, struct hit *hit, bool may_sleep)
{
	/* Most hits are over after one turn. The call also makes the verifier forget what `hit`
	 * holds, which matters on kernels where it checks only the first turn of a loop. */
	if (advance(thread, hit) != OUTCOME_FINISHED) {
		struct firing firing = { context, thread, hit };
		/* A plan has no loops, and a step runs twice at most. */
		loop(2 * MAX_STEPS + MAX_SITES, may_sleep ? advance_sleeping : advance_atomic, &firing, 0);
	}
	return hit->records;
}
