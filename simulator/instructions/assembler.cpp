#include "assembler.h"

#include <set>

#include "decoders.h"

namespace simulator {
namespace {

// ---- Opcodes

Action copy(const Statement& s) { return s.has("bulk") ? bulk_copy(s) : async_copy(s); }
// A generic address of global memory or of a parameter is the host's address already.
Action convert_address(const Statement& s) { return s.has("global") || s.has("param") ? move(s) : Action(); }
Action ignore(const Statement&) { return do_nothing; }
Action arithmetic(const Statement& s) {
  if (s.words.size() < 2 || !has_width(s.type())) return {};
  return is_float(s.type()) ? float_arithmetic(s) : integer_arithmetic(s);
}

struct Decoder {
  Action (*decode)(const Statement&);
  Instruction::Kind kind = Instruction::kPerLane;
};

Decoder decoder_for(const string& operation) {
  static const std::map<string, Decoder> decoders = {
      {"bar", {named_barrier, Instruction::kWholeWarp}},
      {"barrier", {named_barrier, Instruction::kWholeWarp}},
      {"bfi", {insert_bits}},
      {"cp", {copy}},
      {"cvt", {conversion}},
      {"cvta", {convert_address}},
      {"fence", {ignore}},
      {"griddepcontrol", {grid_dependency}},
      {"ld", {load_or_store}},
      {"ldmatrix", {load_or_store_matrices, Instruction::kWholeWarp}},
      {"mbarrier", {mbarrier}},
      {"membar", {ignore}},
      {"mma", {mma, Instruction::kWholeWarp}},
      {"mov", {move}},
      {"prefetch", {ignore}},
      {"prmt", {permute_bytes}},
      {"selp", {select_by_predicate}},
      {"setmaxnreg", {set_register_budget, Instruction::kWholeWarp}},
      {"setp", {comparison}},
      {"shf", {funnel_shift}},
      {"shfl", {shuffle, Instruction::kWholeWarp}},
      {"st", {load_or_store}},
      {"stmatrix", {load_or_store_matrices, Instruction::kWholeWarp}},
      {"wgmma", {wgmma, Instruction::kWholeWarp}},
  };
  const auto found = decoders.find(operation);
  return found == decoders.end() ? Decoder{arithmetic} : found->second;
}

// ---- Text

vector<string> split(const string& text, const char* separators) {
  vector<string> words;
  size_t start = text.find_first_not_of(separators);
  while (start != string::npos) {
    const size_t end = text.find_first_of(separators, start);
    words.push_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return words;
}

// At the commas that are not inside brackets or braces.
vector<string> split_operands(const string& text) {
  vector<string> operands(1);
  int depth = 0;
  for (char letter : text) {
    if (letter == '[' || letter == '{') ++depth;
    if (letter == ']' || letter == '}') --depth;
    if (letter == ',' && depth == 0) {
      operands.emplace_back();
    } else {
      operands.back() += letter;
    }
  }
  return operands;
}

// A parameter or a shared variable: ".param .u64 name", or ".shared .align 16 .b8 name[128]".
struct Variable {
  string name;
  u32 size, alignment;

  explicit Variable(const string& declaration) {
    const vector<string> words = split(declaration, " \t\n[]");
    if (declaration.find('[') == string::npos) {
      name = words.back();
      size = alignment = width(words[words[1] == ".align" ? 3 : 1]) / 8;
    } else {
      name = words[words.size() - 2];
      size = std::stoi(words.back()) * width(words[3]) / 8;
      alignment = std::stoi(words[2]);
    }
  }

  // Puts it behind the `used` bytes, and returns its offset.
  u32 place(u32& used) const {
    const u32 offset = (used + alignment - 1) / alignment * alignment;
    used = offset + size;
    return offset;
  }
};

class Assembler {
 public:
  Assembler(const string& module, Kernel& kernel) : module_(module), kernel_(kernel) {}

  void read_entry(const string& name) {
    const size_t entry = module_.find(".entry " + name + "(");
    require(entry != string::npos, "the module has no such entry");
    for (const string& line : split(module_.substr(0, module_.find(".entry")), "\n")) {
      if (line.starts_with(".extern .shared")) dynamic_shared_name_ = split(line, " [];").back();
    }
    const size_t open = module_.find('(', entry), close = module_.find(')', open);
    read_parameters(module_.substr(open + 1, close - open - 1));
    read_body(module_.find('{', close));
    kernel_.code.push_back({.kind = Instruction::kExit});
    for (const auto& [index, label] : branches_) kernel_.code[index].target = labels_.at(label);
  }

 private:
  void read_parameters(const string& list) {
    u32 used = 0;
    for (const string& declaration : split(list, ",")) {
      const Variable parameter(declaration);
      const u32 offset = parameter.place(used);
      kernel_.parameters.push_back({offset, parameter.size});
      addresses_[parameter.name] = reinterpret_cast<u64>(kernel_.arguments + offset);
    }
  }

  // From the opening brace at `position` to the one that closes it.
  void read_body(size_t position) {
    int depth = 0;
    do {
      position = module_.find_first_not_of(" \t\n;", position);
      require(position != string::npos, "the entry has no closing brace");
      const string word = module_.substr(position, module_.find_first_of(" \t\n;", position) - position);
      if (word.starts_with("//") || word == ".loc") {
        position = module_.find('\n', position);
      } else if (word[0] == '{' || word[0] == '}') {
        depth += word[0] == '{' ? 1 : -1;
        ++position;
      } else if (word.back() == ':') {
        labels_[word.substr(0, word.size() - 1)] = kernel_.code.size();
        position += word.size();
      } else {
        const size_t end = module_.find(';', position);
        const string text = module_.substr(position, end - position);
        word[0] == '.' ? read_directive(text) : read_instruction(text);
        position = end;
      }
    } while (depth > 0);
  }

  void read_directive(const string& text) {
    if (text.starts_with(".reg")) {
      for (const string& word : split(text, " \t\n,")) declared_.insert(word.substr(0, word.find('<')));
    }
    if (!text.starts_with(".shared")) return;
    const Variable variable(text);
    addresses_[variable.name] = kSharedBase + variable.place(kernel_.static_shared_bytes);
  }

  void read_instruction(const string& text) {
    constexpr int kShownLength = 160;
    Instruction instruction{.text = text.substr(0, kShownLength)};
    // Local memory may be declared, as LLVM sometimes does without using it.
    if (text.find("local") != string::npos) throw std::runtime_error("not simulated: " + text);
    const vector<string> words = split(text, " \t\n");
    const bool guarded = text[0] == '@';
    if (guarded) {
      instruction.guard_negated = text[1] == '!';
      instruction.guard = register_for(words[0].substr(instruction.guard_negated ? 2 : 1));
    }
    const string& opcode = words[guarded ? 1 : 0];
    Statement statement{split(opcode, "."), {}, literal_values_};
    if (statement.operation() == "bra") {
      instruction.kind = Instruction::kBranch;
      branches_.emplace_back(kernel_.code.size(), words.back());
    } else if (statement.operation() == "ret" || statement.operation() == "exit") {
      instruction.kind = Instruction::kExit;
    } else {
      statement.operands = read_operands(text.substr(text.find(opcode) + opcode.size()));
      const Decoder decoder = decoder_for(statement.operation());
      instruction.kind = decoder.kind;
      instruction.action = decoder.decode(statement);
      if (!instruction.action) throw std::runtime_error("not simulated: " + text);
    }
    kernel_.code.push_back(std::move(instruction));
  }

  vector<Operand> read_operands(const string& text) {
    vector<Operand> operands;
    for (const string& operand_text : split_operands(text)) {
      Operand operand;
      for (const string& item : split(operand_text, ",|")) {
        const vector<string> terms = split(item, " \t\n[]{}+");
        if (!terms.empty()) operand.registers.push_back(register_for(terms[0]));
        if (terms.size() > 1) operand.offset = std::stoll(terms[1], nullptr, 0);
      }
      if (!operand.registers.empty()) operands.push_back(operand);
    }
    return operands;
  }

  int register_for(const string& word) {
    if (word == "_") return 0;
    if (word.starts_with("0f") || word.starts_with("0d")) return literal(std::stoull(word.substr(2), nullptr, 16));
    if (isdigit(word[0]) || word[0] == '-') return literal(std::stoull(word, nullptr, 0));
    if (addresses_.contains(word)) return literal(addresses_[word]);
    if (word == dynamic_shared_name_) {
      require(!kernel_.static_shared_bytes, "not simulated: static and dynamic shared memory together");
      return literal(kSharedBase);
    }
    return find_or_add(is_declared(word) ? named_registers_ : kernel_.specials, word);
  }

  // By its own name, or as one of a numbered family such as %r<16>. Any other register is a special one.
  bool is_declared(const string& name) const {
    const string family = name.substr(0, name.find_last_not_of("0123456789") + 1);
    return declared_.contains(name) || declared_.contains(family);
  }

  int literal(u64 value) {
    const int number = find_or_add(kernel_.literals, value);
    literal_values_[number] = value;
    return number;
  }

  template <class Key>
  int find_or_add(std::map<Key, int>& numbers, const Key& key) {
    const auto [found, is_new] = numbers.try_emplace(key, kernel_.registers);
    if (is_new) ++kernel_.registers;
    return found->second;
  }

  const string& module_;
  Kernel& kernel_;
  string dynamic_shared_name_;
  std::map<string, u64> addresses_;  // of parameters and shared variables
  std::set<string> declared_;
  std::map<string, int> named_registers_;
  std::map<int, u64> literal_values_;
  std::map<string, int> labels_;
  vector<std::pair<int, string>> branches_;  // each instruction and its label
};

}  // namespace

std::unique_ptr<Kernel> assemble(const string& module, const string& entry) {
  auto kernel = std::make_unique<Kernel>();
  Assembler(module, *kernel).read_entry(entry);
  return kernel;
}

}  // namespace simulator
