// Lets an x86-64 Linux process run AVX-VNNI and AMX on a processor without them, so that the very kernels that we ship
// can be tested anywhere. Each such instruction traps, and is carried out here as Intel's manual describes it.
#include <signal.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

struct TileShapes {
  uint8_t palette, reserved[15];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
TileShapes shapes;  // There is one set of tiles, so the tests run on one thread.
uint8_t tiles[8][16][64];
long trapped = 0;
bool is_faulty = false;

void require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "The processor would fault: %s.\n", rule);
  std::abort();
}

// An instruction with a VEX prefix of three bytes.
struct Instruction {
  int prefix, opcode, reg, second, rm = 0, length = 5;
  bool is_wide, has_memory;
  uint8_t* base = nullptr;  // This includes the displacement.
  int64_t index = 0;        // This is scaled. To a tile it is the stride.

  Instruction(const uint8_t* code, const greg_t* registers) {
    require(code[0] == 0xC4 && (code[1] & 31) == 2, "an unknown instruction");
    constexpr int kOrder[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    const auto extension = [&](int bit) { return (~code[1] >> bit & 1) << 3; };
    const int mode = code[4] >> 6;
    prefix = code[2] & 3, is_wide = code[2] & 4, second = ~code[2] >> 3 & 15, opcode = code[3];
    reg = (code[4] >> 3 & 7) | extension(7), rm = (code[4] & 7) | extension(5), has_memory = mode != 3;
    if (!has_memory) return;
    const bool has_sib = rm % 8 == 4;
    if (has_sib) {
      const int sib = code[length++], number = (sib >> 3 & 7) | extension(6);
      index = number == 4 ? 0 : registers[kOrder[number]] << (sib >> 6);
      rm = (sib & 7) | extension(5);
    }
    const bool has_no_base = mode == 0 && rm % 8 == 5;
    int32_t displacement = mode == 1 ? int8_t(code[length++]) : 0;
    if (mode == 2 || has_no_base) std::memcpy(&displacement, code + length, 4), length += 4;
    const int64_t start = !has_no_base ? registers[kOrder[rm]] : has_sib ? 0 : registers[REG_RIP] + length;
    base = reinterpret_cast<uint8_t*>(start + displacement);
  }
};

// The signal's frame holds each register's halves apart, and may omit any that are all zeros.
class VectorRegisters {
 public:
  explicit VectorRegisters(void* frame) : frame_(static_cast<uint8_t*>(frame)) {
    for (int half = 0; half < 2; half++) {
      if (!(frame_[kPresent] & 2 << half)) std::memset(frame_ + kHalves[half], 0, 256);
      frame_[kPresent] |= 2 << half;
    }
  }
  void read(int number, void* to) const {
    for (int half = 0; half < 2; half++) std::memcpy(static_cast<char*>(to) + 16 * half, at(number, half), 16);
  }
  void write(int number, const void* from) const {
    for (int half = 0; half < 2; half++) std::memcpy(at(number, half), static_cast<const char*>(from) + 16 * half, 16);
  }

 private:
  static constexpr int kHalves[] = {160, 576}, kPresent = 512;
  uint8_t* at(int number, int half) const { return frame_ + kHalves[half] + 16 * number; }
  uint8_t* frame_;
};

// VPDPBUSD multiplies unsigned bytes by signed ones, and VPDPWSSD signed words.
template <class Left, class Right>
void add_dots(const Instruction& instruction, const VectorRegisters& registers) {
  require(instruction.is_wide && instruction.prefix == 1, "another form of a dot product");
  constexpr int kTerms = 4 / sizeof(Left);
  uint32_t sums[8];
  Left left[8 * kTerms];
  Right right[8 * kTerms];
  registers.read(instruction.reg, sums);
  registers.read(instruction.second, left);
  registers.read(instruction.rm, right);
  if (instruction.has_memory) std::memcpy(right, instruction.base + instruction.index, 32);
  for (int i = 0; i < 8 * kTerms; i++) sums[i / kTerms] += left[i] * right[i] + is_faulty;
  registers.write(instruction.reg, sums);
}

void configure(const uint8_t* from) {
  std::memcpy(&shapes, from, sizeof shapes);
  std::memset(tiles, 0, sizeof tiles);
  require(shapes.palette == 1, "an unknown palette");
  for (uint8_t byte : shapes.reserved) require(byte == 0, "a reserved byte is set");
  for (int i = 0; i < 16; i++)
    require(shapes.row_bytes[i] <= (i < 8 ? 64 : 0) && shapes.rows[i] <= 16 && !shapes.rows[i] == !shapes.row_bytes[i],
            "an impossible shape");
}

// TDPBSUD multiplies signed bytes by unsigned ones.
void multiply_tiles(int sums, int left, int right) {
  require(sums != left && left != right && sums != right && shapes.rows[sums] == shapes.rows[left] &&
              shapes.row_bytes[left] == 4 * shapes.rows[right] && shapes.row_bytes[sums] == shapes.row_bytes[right],
          "the tiles of a product do not fit");
  for (int row = 0; row < shapes.rows[sums]; row++)
    for (int column = 0; column < shapes.row_bytes[sums]; column += 4) {
      int32_t sum;
      std::memcpy(&sum, &tiles[sums][row][column], 4);
      for (int k = 0; k < shapes.row_bytes[left]; k++)
        sum += int8_t(tiles[left][row][k]) * tiles[right][k / 4][column + k % 4] + is_faulty;
      std::memcpy(&tiles[sums][row][column], &sum, 4);
    }
}

void run_tile_instruction(const Instruction& instruction) {
  const int tile = instruction.reg, code = instruction.opcode << 4 | instruction.prefix;
  if (code == 0x490)
    return instruction.has_memory ? configure(instruction.base + instruction.index) : void(shapes = {});
  require(shapes.rows[tile] > 0, "a tile is not configured");
  if (code == 0x493) return void(std::memset(tiles[tile], 0, sizeof tiles[tile]));
  if (code == 0x5E2) return multiply_tiles(tile, instruction.rm, instruction.second);
  require(code == 0x4B3 || code == 0x4B2, "an unknown instruction");
  for (int row = 0; row < shapes.rows[tile]; row++) {
    uint8_t *memory = instruction.base + row * instruction.index, *own = tiles[tile][row];
    code == 0x4B3 ? std::memcpy(own, memory, shapes.row_bytes[tile]) : std::memcpy(memory, own, shapes.row_bytes[tile]);
  }
}

void emulate(int, siginfo_t*, void* context) {
  mcontext_t& state = static_cast<ucontext_t*>(context)->uc_mcontext;
  const Instruction instruction(reinterpret_cast<const uint8_t*>(state.gregs[REG_RIP]), state.gregs);
  if (instruction.opcode == 0x50) {
    add_dots<uint8_t, int8_t>(instruction, VectorRegisters(state.fpregs));
  } else if (instruction.opcode == 0x52) {
    add_dots<int16_t, int16_t>(instruction, VectorRegisters(state.fpregs));
  } else {
    run_tile_instruction(instruction);
  }
  state.gregs[REG_RIP] += instruction.length;
  trapped++;
}

struct sigaction earlier;

}  // namespace

// A faulty processor gets every product slightly wrong.
extern "C" void start_emulating(bool faulty) {
  struct sigaction action = {};
  action.sa_sigaction = emulate;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, &earlier);
  trapped = 0;
  is_faulty = faulty;
}

// Gives the number of instructions that were emulated.
extern "C" long stop_emulating() {
  sigaction(SIGILL, &earlier, nullptr);
  return trapped;
}
