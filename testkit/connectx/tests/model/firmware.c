/* Makes, exports and imports keys through DEVX. A field is a big-endian bit offset and a width. */
#include "driver.h"
#include <sys/wait.h>

enum { BODY = 0x80, MKEY = 0xff01, PIECE = 4096 };
static char memory[3 * PIECE], landing[2 * PIECE];

static uint64_t get(const uint8_t *bytes, int offset, int width)
{
	uint64_t value = 0;
	for (int bit = offset; bit < offset + width; bit++)
		value = 2 * value + !!(bytes[bit / 8] & 0x80 >> bit % 8);
	return value;
}

static void set(uint8_t *bytes, int offset, int width, uint64_t value)
{
	for (int bit = offset + width - 1; value; bit--, value /= 2)
		bytes[bit / 8] |= value % 2 * 0x80 >> bit % 8;
}

static uint32_t number_of(struct ibv_pd *pd)
{
	struct mlx5dv_pd dv = { 0 };
	MUST(!mlx5dv_init_obj(&(struct mlx5dv_obj){ .pd = { pd, &dv } }, MLX5DV_OBJ_PD));
	return dv.pdn;
}

/* A field of a page of capabilities, or -1 if the query fails. */
static int64_t capability(struct ibv_pd *pd, int page, int offset, int width)
{
	uint8_t in[16] = { 0 }, out[4112];
	set(in, 0, 16, 0x100), set(in, 0x30, 16, page << 1 | 1);
	return mlx5dv_devx_general_cmd(pd->context, in, sizeof in, out, sizeof out) ? -1 : get(out, BODY + offset, width);
}

/* A key whose addresses from 0 are the last piece of `memory` and then the first. It allows no remote writes. */
static struct mlx5dv_devx_obj *make_ksm(struct ibv_pd *pd, uint32_t *key)
{
	uint8_t in[0x130] = { 0 }, out[16];
	struct ibv_mr *mr = MUST(ibv_reg_mr(pd, memory, sizeof memory, ALL));
	set(in, 0, 16, 0x200), set(in, BODY + 0x13, 3, 7), set(in, BODY + 0x16, 2, 3), set(in, BODY + 0x20, 24, 0xffffff);
	set(in, BODY + 0x68, 24, number_of(pd)), set(in, BODY + 0xc0, 64, 2 * PIECE), set(in, BODY + 0x1a0, 32, 2);
	set(in, BODY + 0x1db, 5, 12), set(in, 0x300, 32, 2);
	set(in, 0x8a0, 32, mr->lkey), set(in, 0x8c0, 64, (uintptr_t)memory + 2 * PIECE);
	set(in, 0x920, 32, mr->lkey), set(in, 0x940, 64, (uintptr_t)memory);
	struct mlx5dv_devx_obj *object = mlx5dv_devx_obj_create(pd->context, in, sizeof in, out, sizeof out);
	*key = get(out, 0x48, 24) << 8;
	return object;
}

static int allow(struct ibv_pd *pd, uint32_t key, const char *secret)
{
	uint8_t in[64] = { 0 }, out[16];
	set(in, 0, 16, 0xb16), set(in, 0x90, 16, MKEY), set(in, 0xa0, 32, key >> 8);
	strcpy((char *)in + 32, secret);
	return !mlx5dv_devx_general_cmd(pd->context, in, sizeof in, out, sizeof out);
}

/* The imported key, or 0. */
static uint32_t import(struct ibv_pd *pd, int vhca, uint32_t key, const char *secret)
{
	uint8_t in[80] = { 0 }, out[80];
	set(in, 0, 16, 0xa00), set(in, 0x30, 16, MKEY), set(in, 0x60, 1, 1), set(in, BODY, 16, vhca);
	set(in, BODY + 0x20, 32, key >> 8), set(in, BODY + 0x180, 32, number_of(pd));
	strcpy((char *)in + 32, secret);
	return mlx5dv_devx_obj_create(pd->context, in, sizeof in, out, sizeof out) ? get(out, 0x40, 32) << 8 : 0;
}

/* Tries every step, whatever is advertised, and prints how each went. */
static void probe(void)
{
	struct ibv_pd *pd = open_device(0);
	struct mlx5dv_context_attr devx = { MLX5DV_CONTEXT_FLAGS_DEVX };
	uint32_t key;
	printf("devx=%d ", !!mlx5dv_open_device(pd->context->device, &devx));
	printf("ksm=%d ", capability(pd, 0, 0x108, 1) == 1);
	printf("key=%d ", !!make_ksm(pd, &key));
	printf("advertised=%d ", capability(pd, 0x20, 0xe0, 32) == 0x100 && capability(pd, 0x20, 0x100, 64) == 4);
	printf("allowed=%d ", allow(pd, key, "secret"));
	printf("td=%d", !!ibv_alloc_td(pd->context, &(struct ibv_td_init_attr){ 0 }));
}

static void ksm(void)
{
	struct ibv_pd *pd = open_device(0);
	struct ibv_mr *local = MUST(ibv_reg_mr(pd, landing, sizeof landing, ALL));
	uint32_t key;
	struct mlx5dv_devx_obj *object = MUST(make_ksm(pd, &key));
	memcpy(memory + 3 * PIECE - 4, "join", 4), strcpy(memory, "ed");
	MUST(!rdma(pd, IBV_WR_RDMA_READ, part(local, 0, 8), (void *)PIECE - 4, key) && !strcmp(landing, "joined"));
	MUST(rdma(pd, IBV_WR_RDMA_READ, part(local, 0, 8), (void *)(2 * PIECE - 4), key) == IBV_WC_REM_ACCESS_ERR);
	MUST(rdma(pd, IBV_WR_RDMA_WRITE, part(local, 0, 8), 0, key) == IBV_WC_REM_ACCESS_ERR);
	MUST(!mlx5dv_devx_obj_destroy(object));
	MUST(rdma(pd, IBV_WR_RDMA_READ, part(local, 0, 8), 0, key) == IBV_WC_REM_ACCESS_ERR);
}

static void alias(void)
{
	struct ibv_pd *exporter = open_device(0), *importer = open_device(1);
	struct ibv_mr *local = MUST(ibv_reg_mr(importer, landing, sizeof landing, ALL));
	int vhca = capability(exporter, 0, 0x30, 16), other_vhca = capability(importer, 0, 0x30, 16);
	uint32_t key;
	struct mlx5dv_devx_obj *object = MUST(make_ksm(exporter, &key));
	MUST(!import(importer, vhca, key, ""));
	MUST(allow(exporter, key, "secret") && !allow(importer, key, "stolen"));
	MUST(!import(importer, vhca, key, "guess") && !import(importer, other_vhca, key, "secret"));
	uint32_t imported = MUST(import(importer, vhca, key, "secret"));

	strcpy(memory + 2 * PIECE, "as rkey"), strcpy(memory, "as lkey");
	MUST(!rdma(importer, IBV_WR_RDMA_READ, part(local, 0, 8), 0, imported) && !strcmp(landing, "as rkey"));
	struct ibv_sge through_alias = { PIECE, 8, imported };
	MUST(!rdma(importer, IBV_WR_RDMA_WRITE, through_alias, landing, local->rkey) && !strcmp(landing, "as lkey"));
	MUST(rdma(importer, IBV_WR_RDMA_READ, part(local, 0, 8), 0, key) == IBV_WC_REM_ACCESS_ERR);
	MUST(!mlx5dv_devx_obj_destroy(object));
	MUST(rdma(importer, IBV_WR_RDMA_READ, part(local, 0, 8), 0, imported) == IBV_WC_REM_ACCESS_ERR);
}

/* Another process copies within the exporter's memory, and touches none of its own. */
static void alias_in_another_process(void)
{
	struct ibv_pd *pd = open_device(0);
	int vhca = capability(pd, 0, 0x30, 16), status;
	uint32_t key;
	MUST(make_ksm(pd, &key) && allow(pd, key, "secret"));
	strcpy(memory + 2 * PIECE, "moved");
	if (!fork()) {
		uint32_t imported = MUST(import(pd = open_device(1), vhca, key, "secret"));
		exit(rdma(pd, IBV_WR_RDMA_READ, (struct ibv_sge){ PIECE, 8, imported }, 0, imported) || memory[0]);
	}
	MUST(wait(&status) > 0 && status == 0 && !strcmp(memory, "moved"));
}

int main(int argc, char **argv)
{
	SCENARIO(probe);
	SCENARIO(ksm);
	SCENARIO(alias);
	SCENARIO(alias_in_another_process);
	return 2;
}
