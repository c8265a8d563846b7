/* Data that is not one run of host memory. The engine packs it by its layout, or else streams it
 * in pieces through Open MPI's convertor. */
#include "adapter.h"

#include "opal/datatype/opal_convertor.h"

struct scatter {
    opal_convertor_t convertor;
    /* The convertor packs whole basic elements only, and a piece may end inside one. These are
     * the bytes that it has packed past the end of the last piece. With `boundaries`, they are the
     * bytes of the last piece that are not unpacked yet. */
    uint8_t ahead[64];
    size_t ahead_start, ahead_end;
    /* Open MPI overflows a 16-byte buffer when it unpacks a part of a longer basic element. For a
     * type that has one, this packs the receive buffer, only to find where elements end. */
    opal_convertor_t *boundaries;
};

static struct scatter *convertor_for(const void *buffer, size_t count, ompi_datatype_t *type,
                                     bool sends) {
    struct scatter *scatter = malloc(sizeof *scatter);
    if (!scatter) return NULL;
    opal_convertor_t *convertor = &scatter->convertor, *model = ompi_mpi_local_convertor;
    OBJ_CONSTRUCT(convertor, opal_convertor_t);
    if (sends)
        opal_convertor_copy_and_prepare_for_send(model, &type->super, count, buffer, 0, convertor);
    else
        opal_convertor_copy_and_prepare_for_recv(model, &type->super, count, buffer, 0, convertor);
    scatter->boundaries = NULL;
    if (!sends && type->super.bdt_used >> opal_datatype_long_double_complex.id & 1) {
        scatter->boundaries = opal_convertor_create(opal_local_arch, 0);
        opal_convertor_prepare_for_send(scatter->boundaries, &type->super, count, buffer);
    }
    scatter->ahead_start = scatter->ahead_end = 0;
    return scatter;
}

bool scatter_prepare(struct request *request, const void *buffer, size_t count,
                     ompi_datatype_t *type, bool sends) {
    struct tl_op *op = &request->op;
    op->layout = is_on_device(op->base) ? NULL : layout_of(type, count);
    if (!op->layout && !(op->base = convertor_for(buffer, count, type, sends))) return false;
    OBJ_RETAIN(type);
    request->type = type;
    op->packed = request->unusual = true;
    return true;
}

void scatter_release(struct request *request) {
    if (!request->op.layout) {
        struct scatter *scatter = request->op.base;
        OBJ_DESTRUCT(&scatter->convertor);
        if (scatter->boundaries) OBJ_RELEASE(scatter->boundaries);
        free(scatter);
    }
    OBJ_RELEASE(request->type);
    request->type = NULL;
}

static size_t pack_elements(opal_convertor_t *convertor, uint8_t *to, size_t len) {
    struct iovec piece = {to, len};
    uint32_t pieces = 1;
    opal_convertor_pack(convertor, &piece, &pieces, &len);
    return len;
}

/* Takes up to `len` bytes that were packed ahead, packing more if there are none. */
static size_t take_ahead(struct scatter *scatter, uint8_t *to, size_t len) {
    if (scatter->ahead_start == scatter->ahead_end) {
        scatter->ahead_start = 0;
        scatter->ahead_end =
            pack_elements(&scatter->convertor, scatter->ahead, sizeof scatter->ahead);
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
    if (done < len) done += pack_elements(&scatter->convertor, to + done, len - done);
    for (size_t taken = 1; done < len && taken; done += taken)
        taken = take_ahead(scatter, to + done, len - done);
}

static void unpack_bytes(opal_convertor_t *convertor, const uint8_t *from, size_t len) {
    struct iovec piece = {(void *)from, len};
    uint32_t pieces = 1;
    opal_convertor_unpack(convertor, &piece, &pieces, &len);
}

static void unpack_whole_elements(struct scatter *scatter, const uint8_t *from, size_t len) {
    uint8_t stage[2048], ignored[sizeof stage];
    while (len > 0) {
        size_t held = scatter->ahead_end;
        size_t taken = len < sizeof stage - held ? len : sizeof stage - held;
        memcpy(stage, scatter->ahead, held);
        memcpy(stage + held, from, taken);
        size_t whole = pack_elements(scatter->boundaries, ignored, held + taken);
        if (whole > 0) unpack_bytes(&scatter->convertor, stage, whole);
        scatter->ahead_end = held + taken - whole;
        memcpy(scatter->ahead, stage + whole, scatter->ahead_end);
        from += taken, len -= taken;
    }
}

void scatter_unpack(void *opaque, size_t offset, const uint8_t *from, size_t len) {
    struct scatter *scatter = opaque;
    if (offset != scatter->convertor.bConverted + scatter->ahead_end) {
        opal_convertor_set_position(&scatter->convertor, &offset);
        if (scatter->boundaries) opal_convertor_set_position(scatter->boundaries, &offset);
        scatter->ahead_end = 0;
    }
    if (scatter->boundaries)
        unpack_whole_elements(scatter, from, len);
    else
        unpack_bytes(&scatter->convertor, from, len);
}
