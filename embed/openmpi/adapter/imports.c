/* Sending a library's calls of another library's function to one of ours. */
#include "adapter.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>

struct search {
    uintptr_t base;
    const char *name;
    void *function;
    /* The pages that the loader has made read-only. */
    uintptr_t sealed_start, sealed_end;
    bool found, failed;
};

static uintptr_t page_of(uintptr_t address) {
    return address & -(uintptr_t)sysconf(_SC_PAGESIZE);
}

static void overwrite(struct search *search, uintptr_t slot) {
    bool is_sealed = search->sealed_start <= slot && slot < search->sealed_end;
    void *page = (void *)page_of(slot);
    search->found = true;
    if (is_sealed && mprotect(page, 1, PROT_READ | PROT_WRITE) != 0) {
        search->failed = true;
        return;
    }
    __atomic_store_n((void **)slot, search->function, __ATOMIC_RELEASE);
    if (is_sealed) mprotect(page, 1, PROT_READ);
}

static uintptr_t value_of(const Elf64_Dyn *entry, Elf64_Sxword tag) {
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) entry++;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

/* Some loaders add the library's base to these addresses, and others do not. */
static const void *table_of(const Elf64_Dyn *dynamic, Elf64_Sxword tag, uintptr_t base) {
    uintptr_t address = value_of(dynamic, tag);
    return (const void *)(address < base ? base + address : address);
}

static void search_table(struct search *search, const Elf64_Dyn *dynamic, int tag, int size_tag) {
    const Elf64_Rela *relocations = table_of(dynamic, tag, search->base);
    const Elf64_Sym *symbols = table_of(dynamic, DT_SYMTAB, search->base);
    const char *names = table_of(dynamic, DT_STRTAB, search->base);
    for (size_t i = 0; i < value_of(dynamic, size_tag) / sizeof *relocations; i++) {
        const char *name = names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name;
        if (relocations[i].r_addend == 0 && strcmp(name, search->name) == 0)
            overwrite(search, search->base + relocations[i].r_offset);
    }
}

static int search_library(struct dl_phdr_info *library, size_t size, void *argument) {
    (void)size;
    struct search *search = argument;
    const Elf64_Dyn *dynamic = NULL;
    if (library->dlpi_addr != search->base) return 0;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &library->dlpi_phdr[i];
        uintptr_t start = search->base + segment->p_vaddr;
        if (segment->p_type == PT_DYNAMIC) dynamic = (const Elf64_Dyn *)start;
        if (segment->p_type != PT_GNU_RELRO) continue;
        search->sealed_start = page_of(start);
        search->sealed_end = page_of(start + segment->p_memsz);
    }
    if (!dynamic) return 1;
    search_table(search, dynamic, DT_RELA, DT_RELASZ);
    if (value_of(dynamic, DT_PLTREL) == DT_RELA)
        search_table(search, dynamic, DT_JMPREL, DT_PLTRELSZ);
    return 1;
}

bool replace_import(const void *inside, const char *name, void *function) {
    Dl_info library;
    if (!dladdr(inside, &library)) return false;
    struct search search = {(uintptr_t)library.dli_fbase, .name = name, .function = function};
    dl_iterate_phdr(search_library, &search);
    return search.found && !search.failed;
}
