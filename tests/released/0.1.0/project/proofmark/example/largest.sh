largest=$1
for number in "$@"; do
  if [ "$number" -gt "$largest" ]; then largest=$number; fi
done
echo "$largest"
