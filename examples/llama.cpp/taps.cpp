// Writes a taps file for `proofmark explain`, from llama.cpp's evaluation callback:
//
//     taps MODEL.gguf PROMPT FILE.safetensors

#include <cstdio>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "ggml-backend.h"
#include "llama.h"

struct Tensor {
    std::string type;
    std::string shape;
    std::vector<char> bytes;
};

using Taps = std::map<std::string, Tensor>;

// Returns what a taps file calls a node of the graph, or nothing if that is no point of the residual stream.
static std::string tap_name(const char * node) {
    int layer = 0;
    int length = 0;
    if (std::sscanf(node, "ffn_inp-%d%n", &layer, &length) == 1 && !node[length]) {
        return "layers." + std::to_string(layer) + ".mixer";
    }
    if (std::sscanf(node, "l_out-%d%n", &layer, &length) == 1 && !node[length]) {
        return "layers." + std::to_string(layer) + ".mlp";
    }
    return std::string(node) == "embd" ? "embed" : "";
}

// The scheduler first asks whether a node is wanted, and calls again once it has been computed.
static bool on_node(ggml_tensor * node, bool is_asking, void * taps) {
    const std::string name = tap_name(node->name);
    if (is_asking) {
        return !name.empty();
    }
    Tensor tensor{"F32", std::to_string(node->ne[1]) + "," + std::to_string(node->ne[0]), {}};
    tensor.bytes.resize(ggml_nbytes(node));
    ggml_backend_tensor_get(node, tensor.bytes.data(), 0, tensor.bytes.size());
    (*static_cast<Taps *>(taps))[name] = tensor;
    return true;
}

static bool save(const Taps & taps, const char * path) {
    std::string header;
    std::string data;
    for (const auto & [name, tensor] : taps) {
        const std::string start = std::to_string(data.size());
        data.append(tensor.bytes.begin(), tensor.bytes.end());
        header += (header.empty() ? "{\"" : ",\"") + name + "\":{\"dtype\":\"" + tensor.type + "\",\"shape\":[" +
                  tensor.shape + "],\"data_offsets\":[" + start + "," + std::to_string(data.size()) + "]}";
    }
    header += "}";
    const uint64_t length = header.size();
    std::ofstream file(path, std::ios::binary);
    file.write(reinterpret_cast<const char *>(&length), sizeof length) << header << data << std::flush;
    return file.good();
}

static int fail(const char * why) {
    std::fprintf(stderr, "%s\n", why);
    return 1;
}

int main(int count, char ** words) {
    if (count != 4) {
        return fail("usage: taps MODEL.gguf PROMPT FILE.safetensors");
    }
    llama_backend_init();
    llama_model * model = llama_model_load_from_file(words[1], llama_model_default_params());
    if (!model) {
        return fail("cannot load the model");
    }
    const std::string prompt = words[2];
    std::vector<llama_token> tokens(prompt.size() + 2);
    tokens.resize(llama_tokenize(llama_model_get_vocab(model), prompt.data(), prompt.size(), tokens.data(),
                                 tokens.size(), true, false));

    // One pass takes the whole prompt. The last layer keeps only the rows whose logits are asked for.
    Taps taps;
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = settings.n_ubatch = tokens.size() + 1;
    settings.cb_eval = on_node;
    settings.cb_eval_user_data = &taps;
    llama_context * context = llama_init_from_model(model, settings);
    std::vector<int8_t> wanted(tokens.size(), 1);
    llama_batch batch = llama_batch_get_one(tokens.data(), tokens.size());
    batch.logits = wanted.data();
    if (!context || llama_decode(context, batch) != 0) {
        return fail("cannot run the prompt");
    }
    const char * ids = reinterpret_cast<const char *>(tokens.data());
    taps["input_ids"] = {"I32", std::to_string(tokens.size()), {ids, ids + tokens.size() * sizeof tokens[0]}};
    llama_free(context);
    llama_model_free(model);
    return save(taps, words[3]) ? 0 : fail("cannot write the file");
}
