/*
 * The stack machine that runs capture plans, a step at a time.
 *
 * All of its state is in a map, where the verifier does not follow values, so verifying one step
 * verifies every plan. Indexes are masked only to show the verifier that they are in range.
 */
#pragma once

#include "modules.h"
#include "paths.h"
#include "tasks.h"

#define MAX_READ (RECORD_MAX_WORDS * 8)
#define KERNEL_STACK_BYTES (127 * 8)

struct machine {
	u64 registers[REGISTER_SLOTS];
	/* The real one, even where the plan sees it as a callee would. */
	u64 stack_pointer;
	u64 entry[8];
	u64 operands[MAX_OPERANDS];
	/* The memory that the last OUTCOME_NEEDS_PAGES asked for. */
	u64 absent_address, absent_size;
	u32 step, top;
	/* The words of `record` that are filled. */
	u32 length;
	bool has_entry;
	/* The current step follows a pointer of user code, which never reaches kernel memory. */
	bool user_only;
	bool may_sleep;
	/* The expression being evaluated has faulted. */
	bool faulted;
	/* Some read failed that might succeed once the program or the kernel has touched the page. */
	bool met_absent_page;
	struct walk walk;
	/* Plans fit the first half. The rest shows the verifier that any one read fits anywhere. */
	u64 record[2 * RECORD_MAX_WORDS + 4];
};

MAP(steps, BPF_MAP_TYPE_ARRAY, u32, struct step, MAX_STEPS, 0);

enum outcome {
	OUTCOME_MORE,
	OUTCOME_FINISHED,
	/* The plan's condition failed. */
	OUTCOME_ABANDONED,
	/* These two need what only the calling program has: the right to sleep, or its context. */
	OUTCOME_NEEDS_PAGES,
	OUTCOME_NEEDS_STACK,
};

INLINE u64 *operand(struct machine *machine, u32 below_top)
{
	return &machine->operands[(machine->top - below_top) % MAX_OPERANDS];
}

INLINE void push(struct machine *machine, u64 value)
{
	machine->top++;
	*operand(machine, 0) = value;
}

INLINE u64 *record_end(struct machine *machine)
{
	return &machine->record[machine->length % RECORD_MAX_WORDS];
}

/* Where the bytes of the next memory read go. Also serves as scratch space. */
INLINE u8 *read_buffer(struct machine *machine)
{
	return (u8 *)(record_end(machine) + 2);
}

/* Completes a memory read whose bytes are already in place. */
INLINE void record_memory(struct machine *machine, u64 address, u64 status, u32 size)
{
	u64 *words = record_end(machine);
	words[0] = address;
	words[1] = size | status << 32;
	machine->length += 2 + (size + 7) / 8;
	machine->faulted = false;
}

INLINE bool is_kernel_address(const struct machine *machine, u64 address)
{
	return (i64)address < 0 && !machine->user_only;
}

INLINE long read_memory(const struct machine *machine, void *to, u32 size, u64 address)
{
	if (is_kernel_address(machine, address))
		return bpf_probe_read_kernel(to, size, (void *)address);
	return bpf_probe_read_user(to, size, (void *)address);
}

/* After a failed read: whether to have the pages brought in, and then run the step again. */
INLINE bool wants_pages(struct machine *machine, u64 address, u64 size)
{
	if ((i64)address < PAGE_SIZE)
		return false;
	machine->met_absent_page = true;
	if (!machine->may_sleep || (machine->absent_address == address && machine->absent_size == size))
		return false;
	machine->absent_address = address;
	machine->absent_size = size;
	return true;
}

INLINE u64 magnitude(u64 value)
{
	return (i64)value < 0 ? -value : value;
}

/* Kernels before 6.6 have no signed division. */
GLOBAL u64 apply(u32 op, u64 left, u64 right)
{
	u64 result;
	switch (op) {
	case BINARY_ADD: return left + right;
	case BINARY_SUB: return left - right;
	case BINARY_MUL: return left * right;
	case BINARY_DIV_UNSIGNED: return left / right;
	case BINARY_REM_UNSIGNED: return left % right;
	case BINARY_DIV_SIGNED:
		result = magnitude(left) / magnitude(right);
		return (i64)(left ^ right) < 0 ? -result : result;
	case BINARY_REM_SIGNED:
		result = magnitude(left) % magnitude(right);
		return (i64)left < 0 ? -result : result;
	case BINARY_AND: return left & right;
	case BINARY_OR: return left | right;
	case BINARY_XOR: return left ^ right;
	case BINARY_SHL: return left << right % 64;
	case BINARY_SHR: return left >> right % 64;
	case BINARY_SAR: return (i64)left >> right % 64;
	case BINARY_EQ: return left == right;
	case BINARY_NE: return left != right;
	case BINARY_LT_SIGNED: return (i64)left < (i64)right;
	case BINARY_LE_SIGNED: return (i64)left <= (i64)right;
	case BINARY_LT_UNSIGNED: return left < right;
	case BINARY_LE_UNSIGNED: return left <= right;
	}
	return 0;
}

INLINE bool divides(u32 op)
{
	return op == BINARY_DIV_SIGNED || op == BINARY_DIV_UNSIGNED || op == BINARY_REM_SIGNED ||
	       op == BINARY_REM_UNSIGNED;
}

/* Each function below returns false if the step must be run again. */

INLINE bool load(struct machine *machine, u64 address, u64 size, u64 *value)
{
	*value = 0;
	barrier_var(size);
	if (machine->faulted || size > sizeof(*value) || !read_memory(machine, value, size, address))
		return true;
	if (wants_pages(machine, address, size))
		return false;
	machine->faulted = true;
	return true;
}

INLINE bool record_bytes(struct machine *machine, u64 address, u64 length, u64 limit)
{
	u64 size = (length < limit ? length : limit) % MAX_READ;
	if (machine->faulted)
		record_memory(machine, 0, STATUS_NO_ADDRESS, 0);
	else if (!size || !read_memory(machine, read_buffer(machine), size, address))
		record_memory(machine, address, length > size ? STATUS_CUT : STATUS_WHOLE, size);
	else if (wants_pages(machine, address, size))
		return false;
	else
		record_memory(machine, address, STATUS_FAULT, 0);
	return true;
}

INLINE bool record_text(struct machine *machine, u64 address, u64 limit)
{
	if (machine->faulted) {
		record_memory(machine, 0, STATUS_NO_ADDRESS, 0);
		return true;
	}
	u8 *text = read_buffer(machine);
	limit %= MAX_READ;
	long size;
	if (is_kernel_address(machine, address))
		size = bpf_probe_read_kernel_str(text, limit, (void *)address);
	else
		size = bpf_probe_read_user_str(text, limit, (void *)address);
	if (size < 0) {
		if (wants_pages(machine, address, limit))
			return false;
		record_memory(machine, address, STATUS_FAULT, 0);
		return true;
	}
	/* The size counts the NUL, but some kernels give 0 for empty text in user memory. */
	if (!size && limit) {
		text[0] = 0;
		size = 1;
	}
	/* The helper ends a full buffer with a NUL, whatever byte it read there. */
	u64 last = (u64)(size - 1) % MAX_READ;
	if (size && size == limit)
		read_memory(machine, &text[last], 1, address + last);
	if (size && !text[last])
		record_memory(machine, address, STATUS_WHOLE, last);
	else
		record_memory(machine, address, STATUS_CUT, size);
	return true;
}

/* Copies a page at a time, since nothing says where the stack ends. */
GLOBAL int record_user_stack(struct machine *machine)
{
	if (!machine)
		return 0;
	u64 start = machine->stack_pointer;
	u8 *bytes = read_buffer(machine);
	u64 saved[] = { machine->registers[REG_PROGRAM_COUNTER], UNWIND_REGISTERS(machine->registers) };
	__builtin_memcpy(bytes, saved, sizeof(saved));
	u64 size = 0;
	for (int page = 0; page < RECORD_STACK_LIMIT / PAGE_SIZE - 1; page++) {
		u64 chunk = PAGE_SIZE - (start + size) % PAGE_SIZE;
		if (bpf_probe_read_user(bytes + sizeof(saved) + size, chunk, (void *)(start + size)))
			break;
		size += chunk;
	}
	record_memory(machine, start, STATUS_RAW_STACK, sizeof(saved) + size);
	return 0;
}

INLINE void record_kernel_stack(struct machine *machine, void *context)
{
	/* The first address is the probe's own. */
	long size = bpf_get_stack(context, read_buffer(machine), KERNEL_STACK_BYTES, 1);
	record_memory(machine, 0, size < 0 ? STATUS_FAULT : STATUS_WHOLE, size < 0 ? 0 : size);
}

INLINE void bring_pages_in(struct machine *machine)
{
	u32 size = machine->absent_size % MAX_READ;
	bpf_copy_from_user(read_buffer(machine), size, (void *)machine->absent_address);
}

/* Pushes one of the current task's values. */
GLOBAL int push_task_value(struct machine *machine, u32 which)
{
	if (!machine)
		return 0;
	u64 value = 0;
	switch (which) {
	case TASK_VALUE_PID:
		value = visible_id(true);
		break;
	case TASK_VALUE_TID:
		value = visible_id(false);
		break;
	case TASK_VALUE_UID:
		value = current_uid();
		break;
	case TASK_VALUE_CPU:
		value = bpf_get_smp_processor_id();
		break;
	case TASK_VALUE_CGROUP:
		value = bpf_get_current_cgroup_id();
		break;
	case TASK_VALUE_TASK:
		value = bpf_get_current_task();
		break;
	case TASK_VALUE_CPU_OFFSET:
		machine->faulted |= !find_cpu_offset(&value);
		break;
	}
	push(machine, value);
	return 0;
}

/* Runs one step, and returns an outcome. */
GLOBAL int run_step(struct machine *machine)
{
	if (!machine)
		return OUTCOME_ABANDONED;
	u32 index = machine->step;
	const struct step *step = bpf_map_lookup_elem(&steps, &index);
	if (!step)
		return OUTCOME_ABANDONED;

	u32 depth = machine->top;
	machine->user_only = step->flags & STEP_USER_ONLY;
	if (step->operand != NO_OPERAND)
		push(machine, machine->registers[step->operand % REGISTER_SLOTS] + step->value);
	u64 *top = operand(machine, 0), value;
	switch (step->op) {
	case OP_END:
		return OUTCOME_FINISHED;
	case OP_ENTRY:
		machine->faulted |= !machine->has_entry;
		push(machine, machine->entry[step->small % 8]);
		break;
	case OP_TASK:
		push_task_value(machine, step->small);
		break;
	case OP_SECTION:
		push(machine, section_anchor(step->count, step->small));
		break;
	case OP_LOAD:
		if (!load(machine, *top, step->small, &value))
			goto again;
		*top = value;
		break;
	case OP_BEGIN_PATH:
		machine->faulted |= machine->user_only;
		begin_walk(&machine->walk, *top, step->small);
		break;
	case OP_WALK_PATH:
		value = machine->faulted ? PROGRESS_FAILED : walk_on(&machine->walk);
		if (value == PROGRESS_MORE)
			return OUTCOME_MORE;
		machine->faulted = value == PROGRESS_FAILED;
		*top = (u64)&machine->walk.text[machine->walk.start % PATH_MAX];
		break;
	case OP_BINARY:
		machine->faulted |= !*top && divides(step->small);
		value = apply(step->small, *operand(machine, 1), *top);
		machine->top--;
		*operand(machine, 0) = value;
		break;
	case OP_SKIP:
		index += step->count;
		break;
	case OP_SKIP_IF_ZERO:
		index += *top ? 0 : step->count;
		machine->top--;
		break;
	case OP_MATCH_BYTE:
		if (!load(machine, *top + step->value, 1, &value))
			goto again;
		if (value != step->small) {
			*top = 0;
			index += step->count;
		}
		break;
	case OP_REQUIRE:
		if (machine->faulted || !*top)
			return OUTCOME_ABANDONED;
		machine->top--;
		break;
	case OP_CHECKED_WORD:
		*record_end(machine) = machine->faulted ? STATUS_FAULT : STATUS_WHOLE;
		machine->length++;
		__attribute__((fallthrough));
	case OP_WORD:
		*record_end(machine) = machine->faulted ? 0 : *top;
		machine->length++;
		machine->faulted = false;
		machine->top--;
		break;
	case OP_BYTES:
		if (!record_bytes(machine, *operand(machine, 1), *top, step->count))
			goto again;
		machine->top -= 2;
		break;
	case OP_TEXT:
		if (!record_text(machine, *top, step->count))
			goto again;
		machine->top--;
		break;
	case OP_KERNEL_STACK:
		machine->step++;
		return OUTCOME_NEEDS_STACK;
	case OP_USER_STACK:
		record_user_stack(machine);
		break;
	}
	machine->step = index + 1;
	return OUTCOME_MORE;
again:
	machine->top = depth;
	return OUTCOME_NEEDS_PAGES;
}
