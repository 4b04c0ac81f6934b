package prompt

import (
	"path"
	"slices"
	"strconv"
	"strings"
)

// The paths of chats, completions and embeddings.
var (
	// modelFreeEnds and modelFreePaths need no model in the body: it is in the URL, or the server has only one.
	modelFreeEnds  = strings.Fields(`/chat/completions /v1/completions /v1/embeddings :generateContent :streamGenerateContent`)
	modelFreePaths = strings.Fields(`/completions /completion /infill /embeddings /embedding`)
	// commonEnds are also found in other APIs, where a POST may change something.
	commonEnds = strings.Fields(`/completions /completion /infill /embeddings /embedding /v1/messages /responses
		/api/v1/chat /api/chat /api/generate /api/embed`)
)

// IsInference reports whether a request with a prompt is a chat, a completion or an embedding.
func IsInference(path string, namesModel bool) bool {
	endsWith := func(end string) bool { return strings.HasSuffix(path, end) }
	if slices.ContainsFunc(modelFreeEnds, endsWith) || slices.Contains(modelFreePaths, path) {
		return true
	}
	if !slices.ContainsFunc(commonEnds, endsWith) {
		return false
	}
	// Azure has the model in its URL.
	return strings.Contains(path, "/openai/deployments/") || namesModel && !hasNumberedParent(path)
}

// hasNumberedParent reports whether a path leads to a part of some record, as /surveys/7/responses does.
func hasNumberedParent(urlPath string) bool {
	_, err := strconv.ParseUint(path.Base(path.Dir(urlPath)), 10, 64)
	return err == nil
}

// countingEnds has the paths that only count a prompt's tokens, or apply its template.
var countingEnds = strings.Fields(`/count_tokens /input_tokens :countTokens /tokenize /apply-template`)

func onlyCounts(path string) bool {
	return slices.ContainsFunc(countingEnds, func(end string) bool { return strings.HasSuffix(path, end) })
}
