/* The little that these programs need from the kernel's and libbpf's headers. */
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;
typedef _Bool bool;
enum { false, true };
#define NULL ((void *)0)

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
/* Verified once for each program, however many paths lead to it. It must test pointers for NULL.
 * Being weak keeps callers from relying on what the compiler, unlike the verifier, knows of it. */
#define GLOBAL __attribute__((noinline, weak))
/* Null if the running kernel lacks it. */
#define OPTIONAL_SYMBOL __attribute__((section(".ksyms"), weak))
/* Keeps the compiler from removing a bounds check that only the verifier needs. */
#define OPAQUE(variable) asm volatile("" : "+r"(variable))
#define BARRIER() asm volatile("" ::: "memory")

enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_PERCPU_HASH = 5, MAP_LRU_HASH = 9 };
enum { MAP_NO_PREALLOC = 1, MAP_MMAPABLE = 1 << 10 };
enum { UPDATE_ANY, UPDATE_IF_ABSENT };

/* libbpf reads a map's attributes from the types of these members. */
#define MAP(name, kind, key_type, value_type, entries, flags) \
	struct {                                              \
		int (*type)[kind];                            \
		int (*max_entries)[entries];                  \
		int (*map_flags)[flags];                      \
		int (*key_size)[sizeof(key_type)];            \
		int (*value_size)[sizeof(value_type)];        \
	} name SEC(".maps")

/* Helpers, by their numbers in <linux/bpf.h>. */
static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static long (*const map_update)(void *map, const void *key, const void *value, u64 how) = (void *)2;
static long (*const map_delete)(void *map, const void *key) = (void *)3;
static u64 (*const monotonic_ns)(void) = (void *)5;
static u32 (*const current_cpu)(void) = (void *)8;
static long (*const get_stack)(void *context, void *to, u32 size, u64 skip) = (void *)67;
static long (*const read_user)(void *to, u32 size, u64 from) = (void *)112;
static long (*const read_kernel)(void *to, u32 size, u64 from) = (void *)113;
static long (*const read_user_text)(void *to, u32 size, u64 from) = (void *)114;
static long (*const read_kernel_text)(void *to, u32 size, u64 from) = (void *)115;
static long (*const read_user_sleeping)(void *to, u32 size, u64 from) = (void *)148;
static void *(*const on_cpu)(const void *variable, u32 cpu) = (void *)153;
static void *(*const this_cpu)(const void *variable) = (void *)154;
static struct task_struct *(*const current_task)(void) = (void *)158;
static u64 (*const attach_cookie)(void *context) = (void *)174;
static struct pt_regs *(*const user_registers)(struct task_struct *task) = (void *)175;
static long (*const loop)(u32 times, void *body, void *argument, u64 flags) = (void *)181;
static void *(*const map_lookup_on_cpu)(void *map, const void *key, u32 cpu) = (void *)195;

/* Linux 7.0 gave the session functions a parameter. libbpf ignores the suffix of a name, and
 * binds whichever prototype matches. */
extern bool bpf_session_is_return(void) OPTIONAL_SYMBOL;
extern bool bpf_session_is_return___with_context(void *context) OPTIONAL_SYMBOL;
extern u64 *bpf_session_cookie(void) OPTIONAL_SYMBOL;
extern u64 *bpf_session_cookie___with_context(void *context) OPTIONAL_SYMBOL;

#define PAGE_SIZE 4096
/* In thread_info.status: the thread is in a 32-bit syscall, whose number means something else. */
#define TS_COMPAT 2
/* Fields of the preemption count. */
#define SERVING_SOFTIRQ 0x100
#define HARDIRQ_UNIT 0x10000
#define HARDIRQ_MASK 0xf0000
#define NMI_UNIT 0x100000
#define NMI_MASK 0xf00000
#define MAX_PID_NAMESPACE_LEVEL 32

/* This layout is part of the kernel's ABI. */
struct pt_regs {
	u64 r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di;
	u64 orig_ax, ip, cs, flags, sp, ss;
};

/* libbpf finds the offsets of these members in the running kernel's BTF. */
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct ns_common {
	u32 inum;
};

struct pid_namespace {
	struct ns_common ns;
};

struct upid {
	int nr;
	struct pid_namespace *ns;
};

struct pid {
	u32 level;
	struct upid numbers[1];
};

struct thread_info {
	u32 status;
};

struct thread_struct {
	unsigned long fsbase, gsbase;
};

struct file {
	void *private_data;
};

struct fdtable {
	struct file **fd;
};

struct files_struct {
	struct fdtable *fdt;
};

struct task_struct {
	struct thread_info thread_info;
	void *stack;
	struct files_struct *files;
	struct mm_struct *mm;
	int pid, tgid;
	struct task_struct *group_leader;
	struct pid *thread_pid;
	char comm[16];
	struct thread_struct thread;
};

struct pcpu_hot {
	int preempt_count;
};

#pragma clang attribute pop

/* From 6.2 to 6.14 the preemption count is a member of pcpu_hot. */
extern const int __preempt_count OPTIONAL_SYMBOL;
extern const struct pcpu_hot pcpu_hot OPTIONAL_SYMBOL;

INLINE u32 preempt_count(void)
{
	if (&__preempt_count)
		return *(int *)this_cpu(&__preempt_count);
	if (&pcpu_hot)
		return ((struct pcpu_hot *)this_cpu(&pcpu_hot))->preempt_count;
	return 0;
}
