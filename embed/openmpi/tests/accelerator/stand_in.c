/* An accelerator component for Open MPI 5, with no device behind it. Its memory is a range that the
 * CPU may not touch, so a direct access crashes. Its copies use a second range in that one's place. */
#include "opal_config.h"

#include "opal/constants.h"
#include "opal/mca/accelerator/accelerator.h"

#include <string.h>
#include <sys/mman.h>

enum { LENGTH = 64 << 20 };

/* The tests find these by their names. */
char *stand_in_device, *stand_in_view;

static bool is_device(const void *address) {
    return (uintptr_t)address - (uintptr_t)stand_in_device < LENGTH;
}

static void *reachable(const void *address) {
    return is_device(address) ? stand_in_view + ((char *)address - stand_in_device) : (void *)address;
}

static int check_address(const void *address, int *device, uint64_t *flags) {
    *device = 0, *flags = 0;
    return is_device(address);
}

static int copy(int to_device, int from_device, void *to, const void *from, size_t len,
                opal_accelerator_transfer_type_t direction) {
    (void)to_device, (void)from_device, (void)direction;
    memmove(reachable(to), reachable(from), len);
    return OPAL_SUCCESS;
}

static int tell_device(int *device) {
    *device = 0;
    return OPAL_SUCCESS;
}

static opal_accelerator_base_module_t module = {
    .check_addr = check_address,
    .mem_copy = copy,
    .mem_move = copy,
    .get_device = tell_device,
};

static opal_accelerator_base_module_t *init(void) {
    stand_in_device = mmap(NULL, LENGTH, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    stand_in_view = mmap(NULL, LENGTH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return stand_in_device != MAP_FAILED && stand_in_view != MAP_FAILED ? &module : NULL;
}

static void finalize(opal_accelerator_base_module_t *unused) {
    (void)unused;
}

opal_accelerator_base_component_t mca_accelerator_standin_component = {
    .base_version =
        {
            OPAL_ACCELERATOR_BASE_VERSION_1_0_0,
            .mca_component_name = "standin",
            MCA_BASE_MAKE_VERSION(component, OPAL_MAJOR_VERSION, OPAL_MINOR_VERSION,
                                  OPAL_RELEASE_VERSION),
        },
    .accelerator_init = init,
    .accelerator_finalize = finalize,
};
