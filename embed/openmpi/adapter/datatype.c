/* Data that is not one run, streamed through Open MPI's convertor in the engine's pieces. */
#include "adapter.h"

#include "opal/datatype/opal_convertor.h"

struct scatter {
    opal_convertor_t convertor;
    ompi_datatype_t *type;
    /* The convertor packs whole basic elements only, and a piece may end inside one. These are
     * the bytes that it has packed past the end of the last piece. */
    uint8_t ahead[64];
    size_t ahead_start, ahead_end;
};

bool scatter_prepare(struct request *request, const void *buffer, size_t count,
                     ompi_datatype_t *type, bool sends) {
    struct scatter *scatter = malloc(sizeof *scatter);
    if (!scatter) return false;
    opal_convertor_t *convertor = &scatter->convertor, *model = ompi_mpi_local_convertor;
    OBJ_CONSTRUCT(convertor, opal_convertor_t);
    if (sends)
        opal_convertor_copy_and_prepare_for_send(model, &type->super, count, buffer, 0, convertor);
    else
        opal_convertor_copy_and_prepare_for_recv(model, &type->super, count, buffer, 0, convertor);
    OBJ_RETAIN(type);
    scatter->type = type;
    scatter->ahead_start = scatter->ahead_end = 0;
    request->op.base = request->scatter = scatter;
    request->op.packed = request->unusual = true;
    return true;
}

void scatter_release(struct request *request) {
    OBJ_DESTRUCT(&request->scatter->convertor);
    OBJ_RELEASE(request->scatter->type);
    free(request->scatter);
    request->scatter = NULL;
}

static size_t pack_elements(struct scatter *scatter, uint8_t *to, size_t len) {
    struct iovec piece = {to, len};
    uint32_t pieces = 1;
    opal_convertor_pack(&scatter->convertor, &piece, &pieces, &len);
    return len;
}

/* Takes up to `len` bytes that were packed ahead, packing more if there are none. */
static size_t take_ahead(struct scatter *scatter, uint8_t *to, size_t len) {
    if (scatter->ahead_start == scatter->ahead_end) {
        scatter->ahead_start = 0;
        scatter->ahead_end = pack_elements(scatter, scatter->ahead, sizeof scatter->ahead);
    }
    size_t ready = scatter->ahead_end - scatter->ahead_start;
    if (len > ready) len = ready;
    if (to) memcpy(to, scatter->ahead + scatter->ahead_start, len);
    scatter->ahead_start += len;
    return len;
}

void scatter_pack(void *opaque, size_t offset, uint8_t *to, size_t len) {
    struct scatter *scatter = opaque;
    size_t ready = scatter->ahead_end - scatter->ahead_start;
    if (offset != scatter->convertor.bConverted - ready) {
        /* The convertor goes to the start of the element that holds the offset. */
        size_t position = offset;
        opal_convertor_set_position(&scatter->convertor, &position);
        ready = scatter->ahead_start = scatter->ahead_end = 0;
        if (position < offset) ready = take_ahead(scatter, NULL, offset - position);
    }
    size_t done = ready ? take_ahead(scatter, to, len) : 0;
    if (done < len) done += pack_elements(scatter, to + done, len - done);
    for (size_t taken = 1; done < len && taken; done += taken)
        taken = take_ahead(scatter, to + done, len - done);
}

void scatter_unpack(void *opaque, size_t offset, const uint8_t *from, size_t len) {
    struct scatter *scatter = opaque;
    struct iovec piece = {(void *)from, len};
    uint32_t pieces = 1;
    opal_convertor_set_position(&scatter->convertor, &offset);
    opal_convertor_unpack(&scatter->convertor, &piece, &pieces, &len);
}
