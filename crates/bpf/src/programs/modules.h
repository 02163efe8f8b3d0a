/*
 * Notes which build of an awaited module is loaded, and where its sections are. The kernel tells of
 * a module just before its init function runs, which is too soon for callscope to react.
 */
#pragma once

#include "kernel.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct elf64_sym {
	u64 st_value;
};

struct mod_kallsyms {
	struct elf64_sym *symtab;
	u32 num_symtab;
};

struct module_memory {
	void *base;
	u32 size;
};

struct module {
	char name[1];
	struct mod_kallsyms *kallsyms;
	struct module_memory mem[3];
};

/* Before Linux 6.4. */
struct module_layout {
	void *base;
	u32 text_size, ro_size;
};

struct module___with_layouts {
	struct module_layout core_layout;
};

#pragma clang attribute pop

#define MOD_RODATA 2

struct module_name {
	char bytes[MODULE_NAME_BYTES];
};

/* The map of builds has these. `Modules` in modules.rs writes them as words. */
struct build {
	/* Where the anchor of each section is. The first is zero unless the build is loaded. */
	u64 anchors[MAX_SECTIONS];
	/* The index of each anchor in the module's symbol table, or 0. */
	u64 symbols[MAX_SECTIONS];
	u64 symbol_count;
};

MAP(modules, BPF_MAP_TYPE_HASH, struct module_name, struct loads, MAX_MODULES, 0);
MAP(builds, BPF_MAP_TYPE_HASH, u32, struct build, 2 * MAX_MODULES, 0);

/* Zero unless the build is loaded, and the place of this section is known. */
GLOBAL u64 section_anchor(u32 id, u32 index)
{
	struct build *build = bpf_map_lookup_elem(&builds, &id);
	return build && build->anchors[0] ? build->anchors[index % MAX_SECTIONS] : 0;
}

/* NULL unless the module is awaited. */
INLINE struct loads *loads_of(u64 module)
{
	struct module_name name = {};
	bpf_probe_read_kernel_str(&name, sizeof(name), (void *)(module + OFFSET(module, name)));
	return bpf_map_lookup_elem(&modules, &name);
}

struct note_search {
	u64 start;
	u32 id;
};

static long look_for_build_id(u32 index, struct note_search *search)
{
	/* A note's type, which is 3, and its owner, "GNU". The id follows. */
	const u64 BUILD_ID_NOTE = 0x00554e4700000003;
	u64 address = search->start + 4 * (u64)index;
	if (word_at(address) != BUILD_ID_NOTE)
		return 0;
	search->id = word_at(address + sizeof(u64));
	return 1;
}

/* The start of a module's build id, which is somewhere in its read-only data. */
INLINE u32 build_id_of(u64 address)
{
	struct note_search search = {};
	struct module *module = (void *)address;
	u32 size;
	if (bpf_core_field_exists(module->mem)) {
		search.start = (u64)BPF_CORE_READ(module, mem[MOD_RODATA].base);
		size = BPF_CORE_READ(module, mem[MOD_RODATA].size);
	} else {
		struct module___with_layouts *old = (void *)address;
		u32 text_size = BPF_CORE_READ(old, core_layout.text_size);
		search.start = (u64)BPF_CORE_READ(old, core_layout.base) + text_size;
		size = BPF_CORE_READ(old, core_layout.ro_size) - text_size;
	}
	bpf_loop(size / 4, look_for_build_id, &search, 0);
	return search.id;
}

SEC("raw_tp/module_load")
int module_loaded(u64 *arguments)
{
	stay_on_kernel_stack(arguments);
	u64 module = arguments[0];
	struct loads *loads = loads_of(module);
	if (!loads)
		return 0;
	u32 id = build_id_of(module);
	loads->latest_build = id;
	struct build *build = bpf_map_lookup_elem(&builds, &id);
	if (!build) {
		loads->of_unknown_builds++;
		return 0;
	}

	/* Until the init function has run, this is the file's whole table, with real addresses. */
	u64 kallsyms = word_at(module + OFFSET(module, kallsyms));
	u64 table = word_at(kallsyms + OFFSET(mod_kallsyms, symtab));
	bool is_stripped = (u32)word_at(kallsyms + OFFSET(mod_kallsyms, num_symtab)) != build->symbol_count;
	for (int index = 1; index < MAX_SECTIONS; index++) {
		u64 symbol = table + build->symbols[index] * bpf_core_type_size(struct elf64_sym);
		build->anchors[index] = is_stripped ? 0 : word_at(symbol + OFFSET(elf64_sym, st_value));
	}
	build->anchors[0] = module;
	return 0;
}

SEC("raw_tp/module_free")
int module_freed(u64 *arguments)
{
	stay_on_kernel_stack(arguments);
	struct loads *loads = loads_of(arguments[0]);
	if (!loads)
		return 0;
	u32 id = loads->latest_build;
	struct build *build = bpf_map_lookup_elem(&builds, &id);
	if (build)
		build->anchors[0] = 0;
	return 0;
}
