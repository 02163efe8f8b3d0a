/* One site's record: whether the gates let it through, how it is written, and how it moves them. */
#pragma once

#include "tallies.h"

MAP(sites, BPF_MAP_TYPE_ARRAY, u32, struct slot, MAX_SITES, BPF_F_MMAPABLE);

/* One open call. */
struct frame {
	u64 task, stack_pointer, function;
};

MAP(user_triggers, BPF_MAP_TYPE_HASH, struct frame, bool, 4096, 0);

enum source { SOURCE_KERNEL, SOURCE_SYSCALL, SOURCE_UPROBE };

/* One firing of a probe. */
struct hit {
	u64 stack_pointer;
	/* For a uprobe: its address in the process. */
	u64 address;
	/* The index of the site to run. */
	u32 site;
	u8 source, context;
	/* The value that a site's SITE_ENABLED and SITE_TRIAL bits must have for it to run. */
	u8 wanted_state;
	/* The thread is inside a trigger, or none is needed. */
	bool open;
	/* The only trigger that it is inside has been dropped, so its records are only counted. */
	bool dropping;
	/* The thread no longer passes the filters, but the calls that it has begun must end. */
	bool returns_only;
	/* A syscall's entry is being read again. */
	bool amending;
	/* Set once a site has written a record or opened a gate, which the call's return must end. */
	bool wants_return;
};

INLINE struct hit new_hit(const struct thread *thread, enum source source, u64 stack_pointer,
			  u32 site)
{
	return (struct hit){
		.stack_pointer = stack_pointer,
		.site = site,
		.source = source,
		.wanted_state = SITE_ENABLED | thread->on_trial,
	};
}

INLINE struct slot *site_at(u32 index)
{
	return bpf_map_lookup_elem(&sites, &index);
}

INLINE struct gate *gate_of(struct thread *thread, const struct hit *hit)
{
	return &thread->gates[hit->context % CONTEXTS];
}

INLINE bool is_wanted(const struct hit *hit, const struct slot *site)
{
	if ((site->flags & (SITE_ENABLED | SITE_TRIAL)) != hit->wanted_state)
		return false;
	if (config.filtered && hit->returns_only && site->kind != KIND_RETURN)
		return false;
	return hit->open || site->flags & SITE_TRIGGER;
}

/* The first site of a hit, or NULL if it is clear already that none will record. */
INLINE struct slot *first_site(const struct hit *hit)
{
	struct slot *site = site_at(hit->site);
	return site && (site->next || is_wanted(hit, site)) ? site : NULL;
}

/* Sets what the triggers and the filters say of a hit. */
INLINE void apply_gates(struct thread *thread, struct hit *hit)
{
	if (config.filtered && !thread->on_trial)
		hit->returns_only = !passes_filters();
	if (!config.triggered || thread->on_trial) {
		hit->open = true;
		return;
	}
	struct gate *gate = gate_of(thread, hit);
	if (gate->stack_pointer && !gate->dropped) {
		hit->open = true;
		return;
	}
	bool recorded = false;
	bool dropped = gate->stack_pointer;
	if (hit->context == CONTEXT_TASK || config.interrupts != INTERRUPTS_APART) {
		gate = &thread->gates[CONTEXT_TASK];
		recorded |= gate->stack_pointer && !gate->dropped;
		recorded |= thread->block_open || thread->user_triggers;
		dropped |= (gate->stack_pointer && gate->dropped) || thread->dropped_user_trigger;
	}
	hit->open = recorded || dropped;
	hit->dropping = dropped && !recorded;
}

/* Decides whether a hit in the kernel is to run its sites, and applies the gates to it. */
INLINE bool admit(struct thread *thread, struct hit *hit)
{
	bool in_task = hit->context == CONTEXT_TASK;
	if (in_task && thread->busy)
		return false;
	if (config.patched && !thread->on_trial) {
		int block = read_block(thread);
		if (block == BLOCK_STATE_ABSENT || (in_task && block == BLOCK_STATE_IN_STUB))
			return false;
	}
	struct gate *gate = gate_of(thread, hit);
	if (config.triggered && hit->stack_pointer > gate->stack_pointer)
		gate->stack_pointer = 0;
	apply_gates(thread, hit);
	if (in_task || config.interrupts != INTERRUPTS_LEFT_OUT)
		return true;

	struct slot *site = first_site(hit);
	if (site && site->kind != KIND_RETURN && !thread->on_trial)
		add_to_total(RING_IN_INTERRUPTS, 1);
	return false;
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
		thread->user_triggers -= !bpf_map_delete_elem(&user_triggers, &frame);
	} else if (!bpf_map_lookup_elem(&user_triggers, &frame)) {
		bpf_map_update_elem(&user_triggers, &frame, &present, BPF_ANY);
		thread->user_triggers++;
		hit->open = true;
	}
}

INLINE bool opens_gate(const struct slot *site)
{
	return site->kind == KIND_ENTRY && site->flags & SITE_TRIGGER;
}

INLINE void move_kernel_gate(struct thread *thread, struct hit *hit, const struct slot *site,
			     bool dropped)
{
	struct gate *gate = gate_of(thread, hit);
	if (opens_gate(site) && !gate->stack_pointer) {
		*gate = (struct gate){ hit->stack_pointer, site->function, dropped };
		hit->wants_return = true;
	} else if (site->kind == KIND_RETURN && gate->stack_pointer == hit->stack_pointer &&
		   gate->function == site->function) {
		gate->stack_pointer = 0;
	}
}

/* A trigger whose entry is dropped still opens its gate, so that what runs beneath it is counted. */
INLINE void move_gate(struct thread *thread, struct hit *hit, const struct slot *site, bool dropped)
{
	if (hit->source != SOURCE_UPROBE) {
		if (site->flags & SITE_TRIGGER)
			move_kernel_gate(thread, hit, site, dropped);
	} else if (site->kind == KIND_RETURN) {
		if (thread->dropped_user_trigger == stack_pointer_of(hit, site))
			thread->dropped_user_trigger = 0;
		move_user_gate(thread, hit, site);
	} else if (opens_gate(site) && !dropped) {
		move_user_gate(thread, hit, site);
	} else if (opens_gate(site) && !hit->open) {
		thread->dropped_user_trigger = stack_pointer_of(hit, site);
	}
}

/*
 * A call whose entry is dropped loses its return too. A return in the kernel that is dropped is
 * counted by the reader, which sees that the call is still open.
 */
INLINE void drop(struct thread *thread, struct hit *hit, const struct slot *site)
{
	if (hit->amending)
		return;
	if (site->kind == KIND_ENTRY)
		lose(thread, 2);
	else if (site->kind == KIND_OTHER || (hit->source == SOURCE_UPROBE && !hit->dropping))
		lose(thread, 1);
	if (config.triggered)
		move_gate(thread, hit, site, true);
}

/* Reserves a message for a record of `length` words, and fills in the record's header. */
INLINE u64 *begin_record(struct task_struct *task, struct thread *thread, struct hit *hit,
			 const struct slot *site, u64 length)
{
	u64 *message = NULL;
	if (!hit->dropping && (!has_updates(thread, task) || send_updates(thread)))
		message = reserve(length, site->kind == KIND_RETURN ? ROOM_FOR_ENDS : ROOM_FOR_NEW);
	if (!message) {
		drop(thread, hit, site);
		return NULL;
	}
	u64 context = hit->context | thread->idle_lane;
	if (!thread->idle_lane && hit->source != SOURCE_UPROBE)
		context |= RECORD_HAS_CPU | bpf_get_smp_processor_id() * CONTEXTS;
	u64 *record = message + MESSAGE_WORDS;
	record[0] = site->id | length * RECORD_LENGTH_UNIT | context * RECORD_CONTEXT_UNIT;
	record[1] = bpf_ktime_get_ns();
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
	hit->wants_return = true;
	if (config.triggered)
		move_gate(thread, hit, site, false);
}

/* Adds a site's firing to the sums, in place of writing its record. */
INLINE void tally(struct thread *thread, struct hit *hit, const struct slot *site)
{
	bool is_timed = config.tally & TALLY_TIMED;
	int lost = 0;
	if (site->kind == KIND_OTHER) {
		lost = count_start(site->function, BUCKET_HITS);
	} else if (site->kind == KIND_ENTRY) {
		lost = count_start(site->function, BUCKET_CALLS);
		if (is_timed)
			lost += time_entry(hit->context, hit->stack_pointer, site->function);
		hit->wants_return = is_timed;
	} else if (is_timed) {
		lost = time_return(hit->context, hit->stack_pointer, site->function);
	}
	if (lost)
		lose(thread, lost);
	if (thread->lost)
		send_updates(thread);
}

/* The trial needs its records. */
INLINE bool is_tallied(const struct thread *thread)
{
	return config.tally && !thread->on_trial;
}

/* The verifier allows only constant offsets into the registers, so this cannot be a loop. */
INLINE void copy_plain(volatile u64 *to, u64 count, const struct slot *site,
		       const struct pt_regs *from)
{
	if (count < 1)
		return;
	u64 argument = PT_REGS_PARM1(from), result = PT_REGS_RC(from);
	barrier_var(argument);
	barrier_var(result);
	to[0] = site->flags & SITE_RESULT ? result : argument;
	if (count < 2)
		return;
	to[1] = PT_REGS_PARM2(from);
	if (count < 3)
		return;
	to[2] = PT_REGS_PARM3(from);
	if (count < 4)
		return;
	to[3] = PT_REGS_PARM4(from);
	if (count < 5)
		return;
	to[4] = PT_REGS_PARM5(from);
	if (count < 6)
		return;
	to[5] = PT_REGS_PARM6(from);
}

/* Writes the record of a plain site. */
INLINE void record_plain(struct task_struct *task, struct thread *thread, struct hit *hit,
			 const struct slot *site, const struct pt_regs *from)
{
	if (is_tallied(thread)) {
		tally(thread, hit, site);
		return;
	}
	u64 count = site->plain_count;
	u64 *message = begin_record(task, thread, hit, site, RECORD_HEADER_WORDS + count);
	if (!message)
		return;
	copy_plain(payload_of(message), count, site, from);
	end_record(thread, hit, site, message, MESSAGE_RECORD, RECORD_HEADER_WORDS + count);
}
