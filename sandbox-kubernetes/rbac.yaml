# The least that sandlease needs in its namespace. Bind it to whoever runs sandlease:
#   kubectl -n NAMESPACE apply -f rbac.yaml
#   kubectl -n NAMESPACE create rolebinding sandlease --role sandlease --user USER
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sandlease
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, get, list, patch]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
  # `create` can go once the policies sandlease-deny-all and sandlease-probe exist.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, list]
