/* Posts straight to the device, rightly and in each of the ways that the model must catch. */
#include "driver.h"
#include <immintrin.h>
#include <pthread.h>

enum { THREADS = 28, POSTS = 150, BLOCKS = 3, PAYLOAD = 64 * BLOCKS - 36 };
enum mutation { NONE, SAME_HALF, LATE_RECORD, SHORT_COPY, WRONG_BYTES, WRONG_OPCODE };

struct reg { char *address; unsigned half; pthread_mutex_t *lock; };
struct worker {
	struct ibv_qp *qp;
	struct mlx5dv_qp dv;
	struct reg *reg;
	struct ibv_mr *target;
	uint16_t head;
	int width; /* of each store; 0 rings the plain doorbell */
	enum mutation mutation;
};

__attribute__((target("avx"))) static void store32(char *to, const char *from)
{
	*(volatile __m256i *)to = *(const __m256i *)from;
}

static void store(char *to, const char *from, int width)
{
	if (width == 32)
		store32(to, from);
	else if (width == 16)
		*(volatile __m128i *)to = *(const __m128i *)from;
	else
		*(volatile uint64_t *)to = *(const uint64_t *)from;
}

/* An inline write of three blocks, so that some requests wrap round the end of the queue. */
static void write_directly(struct worker *w, char fill)
{
	_Alignas(32) char wqe[64 * BLOCKS] = { 0 };
	mlx5dv_set_ctrl_seg((void *)wqe, w->head, w->mutation == WRONG_OPCODE ? 0x7f : MLX5_OPCODE_RDMA_WRITE, 0,
			    w->qp->qp_num, 0, 4 * BLOCKS, 0, 0);
	memcpy(wqe + 16, &(struct mlx5_wqe_raddr_seg){ htobe64((uintptr_t)w->target->addr), htobe32(w->target->rkey) }, 16);
	memcpy(wqe + 32, &(uint32_t){ htobe32(MLX5_INLINE_SEG | PAYLOAD) }, 4);
	memset(wqe + 36, fill, PAYLOAD);
	for (int i = 0; i < BLOCKS; i++)
		memcpy((char *)w->dv.sq.buf + w->head++ % w->dv.sq.wqe_cnt * 64, wqe + 64 * i, 64);
	wqe[100] ^= w->mutation == WRONG_BYTES;
	if (w->mutation != LATE_RECORD)
		w->dv.dbrec[MLX5_SND_DBR] = htobe32(w->head);
	asm volatile("sfence" ::: "memory");

	if (w->reg->lock)
		pthread_mutex_lock(w->reg->lock);
	int length = !w->width ? 8 : w->mutation == SHORT_COPY ? 64 : sizeof wqe;
	for (int at = 0; at < length; at += w->width ?: 8)
		store(w->reg->address + w->reg->half + at, wqe + at, w->width);
	asm volatile("sfence" ::: "memory");
	w->reg->half ^= w->mutation == SAME_HALF ? 0 : w->dv.bf.size;
	if (w->reg->lock)
		pthread_mutex_unlock(w->reg->lock);
	w->dv.dbrec[MLX5_SND_DBR] = htobe32(w->head);
}

static void *work(void *argument)
{
	struct worker *w = argument;
	for (int i = 1; i <= POSTS; i++) {
		write_directly(w, i);
		MUST(((volatile char *)w->target->addr)[PAYLOAD - 1] == (char)i);
	}
	return NULL;
}

static struct worker new_worker(struct ibv_pd *pd)
{
	struct worker w = { .qp = loopback(pd), .reg = calloc(1, sizeof *w.reg), .width = 8 };
	MUST(!mlx5dv_init_obj(&(struct mlx5dv_obj){ .qp = { w.qp, &w.dv } }, MLX5DV_OBJ_QP));
	w.reg->address = w.dv.bf.reg;
	w.target = MUST(ibv_reg_mr(pd, calloc(1, PAYLOAD), PAYLOAD, ALL));
	return w;
}

static void alone(int width, enum mutation mutation)
{
	struct worker w = new_worker(open_device(0));
	w.width = width, w.mutation = mutation;
	work(&w);
}

static void plain(void) { alone(0, NONE); }
static void by_8(void) { alone(8, NONE); }
static void by_16(void) { alone(16, NONE); }
static void by_32(void) { alone(32, NONE); }
static void same_half(void) { alone(8, SAME_HALF); }
static void late_record(void) { alone(8, LATE_RECORD); }
static void short_copy(void) { alone(8, SHORT_COPY); }
static void wrong_bytes(void) { alone(8, WRONG_BYTES); }

static void wrong_opcode(void)
{
	struct worker w = new_worker(open_device(0));
	w.width = 0, w.mutation = WRONG_OPCODE;
	write_directly(&w, 1);
	MUST(next(w.qp->send_cq).status == IBV_WC_LOC_QP_OP_ERR);
}

static void wrong_page(void)
{
	struct worker w = new_worker(open_device(0));
	w.width = 0, w.reg = new_worker(open_device(0)).reg;
	write_directly(&w, 1);
	MUST(*(volatile char *)w.target->addr == 0);
}

static void arm_without_record(void)
{
	struct mlx5dv_cq dv = { 0 };
	MUST(!mlx5dv_init_obj(&(struct mlx5dv_obj){ .cq = { new_cq(open_device(0), NULL), &dv } }, MLX5DV_OBJ_CQ));
	*(volatile uint64_t *)((char *)dv.cq_uar + MLX5_CQ_DOORBELL) = htobe64(1ull << 60 | dv.cqn);
}

/* Each thread takes a thread domain while they last, and after that shares an earlier one. */
static void crowd(int locking)
{
	static struct worker workers[THREADS];
	pthread_t threads[THREADS];
	struct ibv_pd *pd = open_device(0);
	for (int i = 0, reused = 0; i < THREADS; i++) {
		struct ibv_td *td = ibv_alloc_td(pd->context, &(struct ibv_td_init_attr){ 0 });
		if (td) {
			struct ibv_parent_domain_init_attr attr = { .pd = pd, .td = td };
			workers[i] = new_worker(MUST(ibv_alloc_parent_domain(pd->context, &attr)));
			continue;
		}
		MUST(errno == ENOMEM);
		struct worker *first = &workers[reused++];
		workers[i] = new_worker(first->qp->pd);
		workers[i].reg = first->reg;
		if (locking && !first->reg->lock)
			pthread_mutex_init(first->reg->lock = malloc(sizeof(pthread_mutex_t)), NULL);
	}
	for (int i = 0; i < THREADS; i++)
		MUST(!pthread_create(&threads[i], NULL, work, &workers[i]));
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
}

static void locked_crowd(void) { crowd(1); }
static void unlocked_crowd(void) { crowd(0); }

static void crash(void)
{
	open_device(0);
	*(volatile char *)"read-only" = 1;
}

int main(int argc, char **argv)
{
	SCENARIO(plain);
	SCENARIO(by_8);
	SCENARIO(by_16);
	SCENARIO(by_32);
	SCENARIO(same_half);
	SCENARIO(late_record);
	SCENARIO(short_copy);
	SCENARIO(wrong_bytes);
	SCENARIO(wrong_opcode);
	SCENARIO(wrong_page);
	SCENARIO(arm_without_record);
	SCENARIO(locked_crowd);
	SCENARIO(unlocked_crowd);
	SCENARIO(crash);
	return 2;
}
